"""CUDA where there is one, and a pretend accelerator that is as strict as a real one about what may meet what."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import bitwright
from bitwright.backend import resources

DEVICE = torch.device("meta")
aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        assert held.dtype != torch.float64, "MPS has no float64"
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def unwrap(value):
    if isinstance(value, OnDevice):
        return value.held
    if isinstance(value, torch.Tensor) and value.is_meta:  # made by torch.tensor, which no mode sees
        raise AssertionError("its values were lost")
    return value


def run(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = any(isinstance(tensor, OnDevice) for tensor in tensors)
    if func in INDEXING:
        tensors = [args[0], *args[2:3]]
    if there and func is not aten.copy_.default:
        assert all(isinstance(tensor, OnDevice) or not tensor.dim() for tensor in tensors), f"{func} mixes devices"
    if there and func is aten.copy_.default:
        assert args[0].dtype != torch.float64, "MPS cannot copy into float64"
    if kwargs.get("device") is not None:
        there, kwargs = kwargs["device"] == DEVICE, kwargs | {"device": torch.device("cpu")}
    result = func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    if func._schema.is_mutable:
        return args[0]
    return tree_map_only(torch.Tensor, OnDevice, result) if there else result


@pytest.mark.parametrize(
    ("family", "to", "effort"),
    [
        ("granitemoe", "mlx", "quick"),
        ("granitemoe", "mlx", "standard"),
        ("llama", "autoround", "standard"),
        ("lfm2_moe", "cactus", "max"),
    ],
)
def test_every_stage_keeps_to_its_device(source_of, family, to, effort, tmp_path, monkeypatch):
    source = source_of(family)
    settings = {"to": to, "bpw": 16 if to == "autoround" else 5, "effort": effort}
    settings |= {} if effort == "quick" else {"tokens": 128}
    expected = bitwright.quantize(source, tmp_path / "cpu", device="cpu", **settings)
    monkeypatch.setattr(resources, "_device", lambda _: DEVICE)
    make = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda data, device=None, **rest: make(data, **rest).to(device))
    monkeypatch.setattr(
        OnDevice, "new_tensor", lambda self, data: make(data, dtype=self.dtype).to(DEVICE), raising=False
    )
    with Factories():
        found = bitwright.quantize(source, tmp_path / "device", **settings)
    assert found.comparison.artifacts[0].kl == pytest.approx(expected.comparison.artifacts[0].kl, rel=0.3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize(
    ("family", "to"),
    [*((family, "mlx") for family in ("granitemoe", "qwen3_5_moe", "gpt_oss")), ("llama", "gguf"), ("lfm2", "cactus")],
)
def test_cuda_repeats_itself_and_loses_what_the_cpu_does(source_of, family, to, tmp_path):
    source, settings = source_of(family), {"to": to, "bpw": 6, "tokens": 1024, "effort": "max"}
    expected, found, again = (
        bitwright.quantize(source, tmp_path / str(run), device=device, **settings)
        for run, device in enumerate(("cpu", "cuda", "cuda"))
    )
    assert found.manifest == again.manifest.model_copy(update={"comparison": found.comparison})
    assert found.plan.predicted_loss == pytest.approx(expected.plan.predicted_loss, rel=0.2)
    scores = bitwright.compare(source, [expected.output, found.output], device="cuda").artifacts
    assert scores[1].kl == pytest.approx(scores[0].kl, rel=0.3)
