import dask.array as da
import numpy as np
import pytest
import xarray as xr


@pytest.fixture
def run():
    """A Dataset with a little of everything, in three blocks."""
    rng = np.random.default_rng(0)
    times = np.datetime64("2024-01-01", "ns") + np.arange(6) * np.timedelta64(100_000_001, "ns")
    times[3] = "NaT"
    return xr.Dataset(
        {
            "image": (
                ("trainId", "y", "x"),
                da.from_array(rng.integers(0, 999, (6, 3, 3), "u2"), (2, 3, 3)),
                {"units": "ADU", "gain": np.float32(1.5)},
            ),
            "spectrum": (("x", "trainId"), rng.normal(size=(3, 6))),
            "wave": ("trainId", np.arange(6) * (1 + 2j)),
            "good": ("trainId", np.arange(6) % 2 == 0),
            "note": ("trainId", np.array(["a", "", "ü", "long one", "e", "f"], object)),
            "dark": (("y", "x"), rng.normal(size=(3, 3))),
            "distance": ((), 0.25, {"units": "m"}),
        },
        {
            "trainId": ("trainId", np.array([10, 11, 0, 12, 12, 2**63 + 1], "u8"), {"source": "timing"}),
            "time": ("trainId", times),
            "delay": ("trainId", np.arange(6).astype("m8[ms]")),
            "x": ["left", "mid", "right"],
            "radius": (("y", "x"), np.arange(9.0).reshape(3, 3)),
            "proposal": 700,
            "unused": ("z", [1, 2]),
        },
        {"title": "run", "on": True, "cuts": {"low": 1, "high": None}, "shape": (1, 2)},
    )
