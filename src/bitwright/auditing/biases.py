"""Read a checkpoint's selection biases by byte range. A router adds such a bias to its scores to choose experts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from bitwright.errors import BitwrightError
from bitwright.model.graph.roles import Role, layer_of, role_of
from bitwright.store.files import Span
from bitwright.store.floats import Floats, decode
from bitwright.store.header import FLOAT_DTYPES, TensorInfo
from bitwright.store.layout import CONCURRENT_READS, Checkpoint

#: These limits bound what an untrusted header can make the audit read.
MAX_EXPERTS = 16_384
MAX_BIASES = 2_000


@dataclass(frozen=True)
class Bias:
    """This holds one selection bias: its entry in the header, the bytes that were read, and their values."""

    name: str
    info: TensorInfo
    span: Span
    values: Floats

    @property
    def finite(self) -> bool:
        """This tells whether no value is NaN or infinite."""
        return bool(np.isfinite(self.values).all())


def read_biases(checkpoint: Checkpoint) -> list[Bias]:
    """Return the selection biases in layer order, but for those in the missing part of a truncated shard."""
    found = {
        name: info
        for name, info in checkpoint.tensors.items()
        if _is_selection_bias(name, info) and info.start + info.nbytes <= checkpoint.shards[info.file].size
    }
    if len(found) > MAX_BIASES or any(info.count > MAX_EXPERTS for info in found.values()):
        raise BitwrightError(
            f"{checkpoint.store.name} has over {MAX_BIASES:,} selection biases, or one for over {MAX_EXPERTS:,} "
            "experts. Check that it is genuine."
        )

    def read(name: str) -> Bias:
        info = found[name]
        span = checkpoint.store.read_range(info.file, info.start, info.nbytes)
        if span is None or len(span.data) != info.nbytes:
            raise BitwrightError(f"{info.file} changed while it was being read. Try again once it is stable.")
        return Bias(name, info, span, decode(span.data, info.dtype))

    names = sorted(found, key=lambda name: (name.startswith("mtp"), layer_of(name) or 0, name))
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        return list(pool.map(read, names))


def _is_selection_bias(name: str, info: TensorInfo) -> bool:
    # This cheap test spares most of a large model's tensors the search for a role.
    if "bias" not in name and "correction" not in name:
        return False
    return role_of(name) is Role.SELECTION_BIAS and info.dtype in FLOAT_DTYPES and info.count > 0
