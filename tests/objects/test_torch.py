import io
import sys

import numpy as np
import pytest

from dask_h5dist import objects
from dask_h5dist._objects.tensors import _DISTRIBUTIONS
from dask_h5dist.errors import UnsupportedError
from tests.objects.checks import assert_same, round_trip
from tests.objects.test_legacy import put

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "dtype", ["bool", "int16", "float16", "bfloat16", "float8_e5m2", "float64", "complex64"]
)
def test_tensors(path, dtype):
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).T
    loaded = round_trip(tensor, path)
    assert (type(loaded), loaded.dtype, loaded.tolist()) == (torch.Tensor, tensor.dtype, tensor.tolist())


def test_tensors_are_detached_and_go_to_the_default_device(path):
    value = [torch.nn.Parameter(torch.ones(2)), torch.tensor(1j).conj(), torch.Size([2, 3]), torch.Size()]
    weights, conjugate, *sizes = round_trip(value, path)
    assert (weights.requires_grad, conjugate.item()) == (False, -1j)
    assert_same(sizes, value[2:])
    with torch.device("meta"):
        assert objects.load(path)[0].device.type == "meta"


def test_sparse_tensor_is_refused(path):
    with pytest.raises(UnsupportedError, match=r"obj\['w'\]"):
        objects.dump({"w": torch.eye(2).to_sparse()}, path)


def distributions():
    kinds, vector = torch.distributions, torch.tensor([0.25, 0.75])
    normal = kinds.Normal(vector, vector)
    special = {
        "Binomial": [kinds.Binomial(3, logits=vector * 100)],
        "Categorical": [kinds.Categorical(vector), kinds.Categorical(logits=vector)],
        "Independent": [kinds.Independent(normal, 1)],
        "LowRankMultivariateNormal": [kinds.LowRankMultivariateNormal(vector, torch.ones(2, 1), vector)],
        "MixtureSameFamily": [kinds.MixtureSameFamily(kinds.Categorical(vector), normal)],
        "Multinomial": [kinds.Multinomial(3, vector)],
        "MultivariateNormal": [kinds.MultivariateNormal(vector, torch.eye(2) + 1)],
        "OneHotCategorical": [kinds.OneHotCategorical(logits=vector)],
        "Uniform": [kinds.Uniform(0, vector)],
    }
    for name, parameters in _DISTRIBUTIONS.items():
        yield from special.get(name) or [
            getattr(kinds, name)(*(vector / n for n, _ in enumerate(parameters, 1)))
        ]


def test_distributions(path):
    originals = list(distributions())
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for loaded, original in zip(round_trip(originals, path), originals, strict=True):
            sample = original.sample((4,))
            assert type(loaded) is type(original)
            torch.testing.assert_close(loaded.log_prob(sample), original.log_prob(sample))


def test_without_torch(path, monkeypatch):
    value = {
        "t": torch.ones(2, dtype=torch.bfloat16),
        "s": torch.Size([2]),
        "d": torch.distributions.Normal(0, 1),
    }
    objects.dump(value, path)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_same(objects.load(path, fields=["t", "s"]), {"t": np.ones(2, "f4"), "s": (2,)})
    with pytest.raises(UnsupportedError, match=r"'/d'.*Install torch"):
        objects.load(path)


def test_tensor_observables(group):
    rows = torch.arange(3, dtype=torch.bfloat16)
    objects.dump({"old": rows[:0]}, group)
    objects.extend(group, {"old": rows, "new": rows.float()})
    with pytest.raises(UnsupportedError, match="bfloat16"):
        objects.extend(group, {"old": rows.float(), "new": rows.float()})
    torch.testing.assert_close(objects.load(group, rows=[2]), {"old": rows[2:], "new": rows[2:].float()})


def test_files_of_tdg(group):
    saved = io.BytesIO()
    torch.save(torch.distributions.Normal(2.0, 1.0), saved)
    put(group, "prior", "torch.object", np.frombuffer(saved.getvalue(), "u1"), version="1.13.1")
    put(group, "shape", "torch.Size", [2, 3], version="1.13.1")
    put(group, "weights", "observable", np.arange(3.0), version="1.13.1")
    with pytest.raises(UnsupportedError, match=r"'/run/prior'.*allow_pickle"):
        objects.load(group)
    loaded = objects.load(group, allow_pickle=True, rows=[-1])
    assert (loaded["prior"].loc, type(loaded["shape"])) == (2, torch.Size)
    torch.testing.assert_close(loaded["weights"], torch.tensor([2.0], dtype=torch.float64))
