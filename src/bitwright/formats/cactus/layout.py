"""The size and header of a Cactus tensor file."""

import math
import struct
from dataclasses import dataclass

HEADER = struct.Struct("<4sIII4QIQQIIQ")
MAGIC = b"CACT"
ALIGNMENT = 32
DATA_START = 96
STOCK_GROUP = 128

INT8_SCALES, DENSE_ROTATION, INTERLEAVED = 1, 2, 4
PRECISIONS = ("INT8", "FP16", "FP32", "CQ1", "CQ2", "CQ3", "CQ4")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class TensorFileLayout:
    precision: str
    shape: tuple[int, ...]
    #: Columns per norm or scale; 0 for floats.
    group: int = 0
    flags: int = 0

    @property
    def bits(self) -> int:
        return int(self.precision.lstrip("CQFPINT"))

    @property
    def metadata_bytes(self) -> int:
        if self.precision.startswith("FP"):
            return 0
        groups = math.prod(self.shape) // self.group
        if self.precision == "INT8":
            return 2 * groups
        rotation = 2 * self.group**2 if self.flags & DENSE_ROTATION else 6 * self.group
        return (2 << self.bits) + 4 * self.shape[1] + 2 * groups + rotation

    @property
    def data_bytes(self) -> int:
        return -(-math.prod(self.shape) * self.bits // 8)

    @property
    def file_bytes(self) -> int:
        return aligned(DATA_START + self.metadata_bytes) + self.data_bytes
