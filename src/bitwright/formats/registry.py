"""The formats that Bitwright writes and reads."""

from bitwright.checkpoint.header import FLOAT_DTYPES
from bitwright.checkpoint.layout import Checkpoint
from bitwright.checkpoint.tensors import StoredTensors, TensorSource
from bitwright.errors import BitwrightError
from bitwright.formats.format import Format
from bitwright.formats.mlx import Mlx, MlxReader

FORMATS: dict[str, type[Format]] = {"mlx": Mlx}
_READERS = (MlxReader,)


def format_named(name: str) -> type[Format]:
    if name not in FORMATS:
        raise BitwrightError(f"{name!r} is not a format that can be written. Use --to {' or '.join(FORMATS)}.")
    return FORMATS[name]


def is_float(checkpoint: Checkpoint) -> bool:
    return all(info.dtype in FLOAT_DTYPES for info in checkpoint.tensors.values())


def open_tensors(checkpoint: Checkpoint) -> TensorSource:
    """The float tensors that a checkpoint stands for, in whichever format it is."""
    for reader in _READERS:
        if reader.recognizes(checkpoint):
            return reader(checkpoint)
    if not is_float(checkpoint):
        raise BitwrightError(f"{checkpoint.store.name} is quantized in a format that cannot be read. Use MLX or float.")
    return StoredTensors(checkpoint)
