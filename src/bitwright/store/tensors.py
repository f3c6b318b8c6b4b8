"""Read the tensors of a checkpoint one at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.store.files import Store
from bitwright.store.header import TensorInfo, header_length, parse_header
from bitwright.store.layout import Checkpoint
from bitwright.store.pinned import Read, fill, flat_bytes

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class TensorSource(Protocol):
    """A tensor source gives named float tensors, whether they are stored as floats or decoded on demand."""

    @property
    def config(self) -> dict[str, Any]:
        """Return the model's config."""

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Return each tensor's dtype and shape, by its name."""

    def load(self, name: str, part: slice = ...) -> Tensor:
        """Return a tensor, or a range of its first axis."""


@runtime_checkable
class StoredSource(Protocol):
    """The tensors of this kind of source lie in files, so they can be read ahead or straight onto a device."""

    def upload(self, device: torch.device, name: str, part: slice) -> Tensor:
        """Return what `load` gives, on a device."""

    def prefetch(self, names: Sequence[str], *, idle: bool) -> None:
        """Begin to read these. `idle` says that the host's processor has time to spare."""


class StoredTensors:
    """This source reads a checkpoint with plain file I/O, since mapped pages would count against the process.

    The `pread` back end of safetensors 0.8 reads a whole tensor for each slice: 99 ms against 0.9 for one expert of 64.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.tensors = checkpoint.tensors

    def load(self, name: str, part: slice = slice(None), device: torch.device | None = None) -> Tensor:
        """Return a tensor in its stored dtype, or a range of its first axis."""
        info = self.tensors[name]
        store = self.checkpoint.store
        return read_tensor(partial(store.read_into, info.file), name, info, part, device, store.readers)


class TensorFile:
    """This reads one safetensors file through its store, which notices if the file is saved over meanwhile."""

    def __init__(self, store: Store, file: str) -> None:
        self._read = partial(store.read_into, file)
        prefix = bytearray(8)
        self._read(0, memoryview(prefix))
        header = bytearray(header_length(bytes(prefix), store.locate(file)))
        self._read(len(prefix), memoryview(header))
        self.tensors = parse_header(bytes(header), store.locate(file))

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        """Return a tensor in its stored dtype, or a range of its first axis."""
        return read_tensor(self._read, name, self.tensors[name], part, None)


def read_tensor(
    read: Read, name: str, info: TensorInfo, part: slice, device: torch.device | None, readers: int = 1
) -> Tensor:
    """Read a range of a tensor's first axis. For CUDA, `readers` threads copy it through pinned buffers."""
    if info.dtype not in TORCH_DTYPES:
        raise BitwrightError(f"{name} is stored as {info.dtype}, which cannot be read. Use a float checkpoint.")
    shape = info.shape
    skipped = 0
    if shape and shape[0]:
        first, last, _ = part.indices(shape[0])
        skipped = first * (info.nbytes // shape[0])
        shape = (last - first, *shape[1:])
    direct = device is not None and device.type == "cuda"
    tensor = torch.empty(shape, dtype=TORCH_DTYPES[info.dtype], device=device if direct else None)
    if direct:
        fill(tensor, read, info.start + skipped, readers)
    else:
        read(info.start + skipped, raw_bytes(tensor))
    return tensor.to(device)


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return a view of a contiguous CPU tensor's memory."""
    return flat_bytes(tensor).numpy().data
