"""Write safetensors headers, and parse them without trusting them.

The safetensors library opens only whole local files; an audit also reads remote and truncated ones, and byte ranges.
"""

import json
import math
import sys
from typing import Any, NamedTuple

from bitwright.errors import BitwrightError

MAX_HEADER_BYTES = 100_000_000  # The safetensors library has the same limit.
MAX_RANK = 16

DTYPE_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
}
FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")


class TensorInfo(NamedTuple):
    """This describes a stored tensor: its dtype, its shape, and where its bytes start in its file."""

    dtype: str
    shape: tuple[int, ...]
    file: str = ""
    start: int = 0

    @property
    def count(self) -> int:  # type: ignore[override]
        """Return the number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Return the size of the tensor's data."""
        return self.count * DTYPE_BITS[self.dtype] // 8


class DamagedError(BitwrightError):
    """A safetensors header is malformed, or does not match its file."""

    def __init__(self, file: str, fault: str) -> None:
        super().__init__(f"{file} has a damaged safetensors header: {fault}. Fetch or export the file again.")


def header_length(prefix: bytes, file: str) -> int:
    """Read the JSON header's length from a file's first eight bytes."""
    if prefix.startswith(b"version "):
        raise BitwrightError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(prefix, "little")
    if not 2 <= length <= MAX_HEADER_BYTES:
        raise DamagedError(file, f"it claims to be {length:,} bytes long, and the limit is {MAX_HEADER_BYTES:,}")
    return length


def parse_header(header: bytes, file: str) -> dict[str, TensorInfo]:
    """List a file's tensors in storage order. They must tile its data without gap or overlap."""
    try:
        entries = json.loads(header.decode("utf-8"), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DamagedError(file, f"it is not valid JSON ({error})") from error
    if not isinstance(entries, dict):
        raise DamagedError(file, "it is not a JSON object")
    entries.pop("__metadata__", None)
    data_start = 8 + len(header)
    tensors = [(name, _tensor(name, entry, file, data_start)) for name, entry in entries.items()]
    # An empty tensor comes before a full one that starts at the same offset.
    tensors.sort(key=lambda pair: (pair[1].start, 0 not in pair[1].shape))
    position = data_start
    for name, info in tensors:
        if info.start != position:
            fault = "overlaps the tensor before it" if info.start < position else "starts beyond the data before it"
            raise DamagedError(file, f"{name!r} {fault}")
        position += info.nbytes
    return dict(tensors)


def encode_header(tensors: dict[str, TensorInfo], metadata: dict[str, str]) -> bytes:
    """Return the bytes that precede the data of these tensors, which are laid out in the order given."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    position = 0
    for name, info in tensors.items():
        entries[name] = {"dtype": info.dtype, "shape": info.shape, "data_offsets": [position, position + info.nbytes]}
        position += info.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise ValueError("a key appears twice")
    return result


def _is_sizes(value: Any) -> bool:
    """Return whether a JSON value is a short list of sizes, as a shape or a pair of offsets is."""
    return type(value) is list and len(value) <= MAX_RANK and all(type(n) is int and 0 <= n < 2**63 for n in value)


def _tensor(name: str, entry: Any, file: str, data_start: int) -> TensorInfo:
    """Check one entry of a header, and describe its tensor."""
    if not isinstance(entry, dict):
        raise DamagedError(file, f"the entry of {name!r} is not an object")
    dtype = entry.get("dtype")
    shape = entry.get("shape", ())
    offsets = entry.get("data_offsets", ())
    if not isinstance(dtype, str) or dtype not in DTYPE_BITS:
        raise DamagedError(file, f"{name!r} has an unknown dtype")
    if not _is_sizes(shape) or not _is_sizes(offsets) or len(offsets) != 2:
        raise DamagedError(file, f"the shape or offsets of {name!r} are out of range")
    if 8 * (offsets[1] - offsets[0]) != math.prod(shape) * DTYPE_BITS[dtype]:
        raise DamagedError(file, f"the offsets of {name!r} do not match its shape and dtype")
    return TensorInfo(sys.intern(dtype), tuple(shape), file, data_start + offsets[0])
