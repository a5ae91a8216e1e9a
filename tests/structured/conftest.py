import h5py
import numpy as np
import pytest


@pytest.fixture
def fields():
    rng = np.random.default_rng(0)
    return {
        "E/x": rng.normal(size=(12, 6, 4)),
        "E/y": rng.normal(size=(12, 6, 4)).astype("f4"),
        "rho": rng.integers(1, 9, (12, 6, 4), dtype="i2"),
    }


@pytest.fixture
def step(tmp_path, fields):
    """A simulation's output: six stored chunks for each field."""
    with h5py.File(tmp_path / "step.h5", "w") as file:
        for name, values in fields.items():
            file.create_dataset(f"fields/{name}", data=values, chunks=(2, 6, 4), compression="gzip")
        file["fields"].attrs["time"] = 1.5
        file["fields/E"].attrs["kind"] = "electric"
        file["fields/E/x"].attrs["sim_unit"] = 2.5
    return tmp_path / "step.h5"
