"""The size and header of a Cactus tensor file."""

import math
import struct
from dataclasses import dataclass

#: Magic, flags, alignment, rank, four dimensions, precision, the bytes of the data and of the metadata, the group size,
#: the groups in a row, and the number of rows.
HEADER = struct.Struct("<4sIII4QIQQIIQ")
MAGIC = b"CACT"
ALIGNMENT = 32
DATA_START = 96
#: The group size of Cactus's own converter.
STOCK_GROUP = 128

#: The header's flags.
INT8_SCALES = 1
DENSE_ROTATION = 2
INTERLEAVED = 4
#: The precisions, in the order of their numbers in the header.
PRECISIONS = ("INT8", "FP16", "FP32", "CQ1", "CQ2", "CQ3", "CQ4")


def aligned(size: int) -> int:
    """Round a number of bytes up to the file's alignment."""
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class TensorFileLayout:
    """What a tensor file's header says, and the sizes that follow from it."""

    precision: str
    shape: tuple[int, ...]
    #: The columns that share a norm or a scale. It is 0 for floats.
    group: int = 0
    flags: int = 0

    @property
    def bits(self) -> int:
        return int(self.precision.lstrip("CQFPINT"))

    @property
    def metadata_bytes(self) -> int:
        """The bytes between the header and the data, which hold INT8's scales or all that decodes CQ's indices."""
        if self.precision.startswith("FP"):
            return 0
        groups = math.prod(self.shape) // self.group
        if self.precision == "INT8":
            return 2 * groups
        codebook = 2 << self.bits
        input_scales = 4 * self.shape[1]  # They are stored with their reciprocals.
        norms = 2 * groups
        rotation = 2 * self.group**2 if self.flags & DENSE_ROTATION else 6 * self.group
        return codebook + input_scales + norms + rotation

    @property
    def data_bytes(self) -> int:
        return -(-math.prod(self.shape) * self.bits // 8)

    @property
    def file_bytes(self) -> int:
        return aligned(DATA_START + self.metadata_bytes) + self.data_bytes
