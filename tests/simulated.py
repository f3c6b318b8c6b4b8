"""A pretend accelerator. It computes on the CPU, but is as strict as a real one about what may meet what."""

import re
import sys
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from bitwright.backend import device
from bitwright.solver.kernels import cpu
from bitwright.solver.kernels.lanes import LANES, WARP

DEVICE = torch.device("meta")
aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
NOT_ON_MPS = (torch.float64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)

#: The kind that is imitated, the rows and columns of each launch of the kernel, and the bytes that were uploaded.
state = SimpleNamespace(kind="cuda", launches=[], uploaded=0)


class OnDevice(torch.Tensor):
    """A tensor that claims to be on the simulated device, and keeps its values in a CPU tensor."""

    @staticmethod
    def __new__(cls, held):
        assert state.kind != "mps" or held.dtype not in NOT_ON_MPS, f"MPS has no {held.dtype}"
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

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype).to(DEVICE)


class Factories(TorchDispatchMode):
    """Catches the operations that make a tensor on the device from nothing."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


@cache
def lacking_on_mps():
    """Return the operations for which torch's table gives the CPU a kernel, and MPS no kernel or decomposition."""
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    entries = {re.match(r"[\w.]+", entry)[0]: entry for entry in table.split("\n- func: ")[1:]}

    def kernels(entry):
        delegate = re.search(r"structured_delegate: ([\w.]+)", entry)
        return " ".join(re.findall(r"^    ([\w, ]+): \w+", entry + (entries[delegate[1]] if delegate else ""), re.M))

    found = {name: kernels(entry) for name, entry in entries.items()}
    return {
        name
        for name, devices in found.items()
        if re.search(r"\bCPU", devices) and not re.search(r"\bMPS|Composite", devices)
    }


def unwrap(value):
    if isinstance(value, OnDevice):
        return value.held
    if isinstance(value, torch.Tensor) and value.is_meta:  # made by torch.tensor, which no mode sees
        raise AssertionError("its values were lost")
    return value


def run(func, args, kwargs):
    """Run an operation on the CPU, after checking that the imitated device would accept it."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = any(isinstance(tensor, OnDevice) for tensor in tensors)
    if func in INDEXING:
        tensors = [args[0], *args[2:3]]
    if there and func is not aten.copy_.default:
        assert all(isinstance(tensor, OnDevice) or not tensor.dim() for tensor in tensors), f"{func} mixes devices"
    if there and state.kind == "mps":
        wanted = args[0].dtype if func is aten.copy_.default else kwargs.get("dtype")
        assert wanted not in NOT_ON_MPS, f"MPS cannot copy into {wanted}"
        assert func.__name__.removesuffix(".default") not in lacking_on_mps(), f"MPS has no {func}"
    if kwargs.get("device") is not None:
        arrives = kwargs["device"] == DEVICE and not there and func is aten._to_copy.default
        state.uploaded += args[0].nbytes if arrives else 0
        there, kwargs = kwargs["device"] == DEVICE, kwargs | {"device": torch.device("cpu")}
    result = func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    if func._schema.is_mutable:
        return args[0]
    return tree_map_only(torch.Tensor, OnDevice, result) if there else result


def launcher(work, programs):
    """Stand in for the GPU's launcher: run the CPU's kernel on the same arguments, and record each launch."""
    assert all(isinstance(field, OnDevice) for field in work if isinstance(field, torch.Tensor))
    launch = cpu.launcher(type(work)(*map(unwrap, work)), programs * WARP // LANES)

    def counted(start, stop):
        state.launches.append((programs * WARP, stop - start))
        launch(start, stop)

    return counted


def backend_like(kind, memory):
    """Return the real back end of a kind of device, with fixed answers in place of its driver's."""
    asks = {"total_memory": memory, "free_memory": memory, "has_bfloat16": False, "release": None}
    methods = {name: lambda _, answer=answer: answer for name, answer in asks.items()}
    return type("Simulated", (device.BACKENDS[kind],), methods | {"count": staticmethod(lambda: 1)})


@contextmanager
def simulated(kind, memory=80 * 2**30):
    """Imitate a device of a kind, `cuda` or `mps`, under the name `meta`, and give the record of its use."""
    make = torch.tensor
    vars(state).update(kind=kind, launches=[], uploaded=0)
    with pytest.MonkeyPatch.context() as patch, Factories():
        patch.setitem(device.BACKENDS, "meta", backend_like(kind, memory))
        patch.setitem(sys.modules, "bitwright.solver.kernels.meta", sys.modules[__name__])
        patch.setattr(torch, "tensor", lambda data, device=None, **rest: make(data, **rest).to(device))
        yield state
