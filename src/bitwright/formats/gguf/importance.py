"""Read and write llama.cpp's importance matrices, which give each matrix's mean squared inputs: the diagonal of its H.

The current format is a GGUF, with the tensors NAME.in_sum2 [matrices, columns] and NAME.counts [matrices, 1]. The older
one starts with a count of entries, each of which has a name, a count of calls and its sums. Only the ratios within a
matrix matter here, so the counts are not read.
"""

import hashlib
import os
import struct
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGUFWriter
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import read_gguf
from bitwright.formats.gguf.convert.layout import Layout
from bitwright.model.weights.inventory import Inventory
from bitwright.store.files import Store
from bitwright.store.locate import Location, open_file

#: The matrices of the largest mixtures of experts have about a third of this.
_LARGEST_BYTES = 4 * 10**9
_SUMS = ".in_sum2"
_REMEDY = "Give --imatrix the file that llama-imatrix wrote for this model."


class ImportanceMatrix(NamedTuple):
    """The content of one file."""

    name: str
    sha256: str
    #: By GGUF tensor: its sums [matrices × columns].
    sums: dict[str, Tensor]
    #: The file itself.
    data: bytearray

    def by_input_group(self, layout: Layout, inventory: Inventory) -> dict[str, Tensor]:
        """Return the sums [matrices, columns] of each input group that has some, in the source's order of columns."""
        unknown = sorted(name for name in self.sums if name.startswith("blk.") and name not in layout.tensors)
        blocks = {name.split(".")[1] for name in layout.tensors if name.startswith("blk.")}
        found = {}
        for name, places in layout.places.items():
            weight = inventory.weights[name]
            sums = self.sums.get(places[0].stored.name)
            if sums is None:
                continue
            if len(sums) != weight.matrices * weight.shape[-1]:
                raise BitwrightError(
                    f"{self.name} is for another model: {places[0].stored.name} has {len(sums):,} values there, and "
                    f"needs {weight.matrices * weight.shape[-1]:,}. {_REMEDY}"
                )
            sums = sums.view(weight.matrices, -1)
            columns = places[0].part.columns
            found[weight.input_group] = sums if columns is None else sums[:, torch.from_numpy(columns).argsort()]
        # A multi-token-prediction block may have been left out, so one further block is no sign of another model.
        if not found or len({name.split(".")[1] for name in unknown} - blocks) > 1:
            raise BitwrightError(f"{self.name} is for a model with other tensors than this one. {_REMEDY}")
        return found


def read_importance(location: Location) -> ImportanceMatrix:
    """Read a file in either format, from a path, a URL or the Hub, and refuse one that is neither."""
    store, file = open_file(os.fspath(location))
    path = store.locate(file)
    start = store.read_range(file, 0, 1)
    if start is None:
        raise BitwrightError(f"Cannot read {path}: there is no such file. {_REMEDY}")
    if start.file_size > _LARGEST_BYTES:
        raise BitwrightError(f"{path} is too large to be an importance matrix. {_REMEDY}")
    data = bytearray(start.file_size)
    store.read_into(file, 0, memoryview(data))
    try:
        sums = _read_current(store, file, data) if data.startswith(b"GGUF") else _read_older(BytesIO(data))
    except (struct.error, ValueError, RuntimeError) as error:
        raise BitwrightError(f"{path} is not an importance matrix, or is cut short. {_REMEDY}") from error
    if not sums:
        raise BitwrightError(f"{path} is not an importance matrix. {_REMEDY}")
    for name, values in sums.items():
        if not (values.isfinite() & (values >= 0)).all():
            raise BitwrightError(f"In {path}, {name} has a sum that is negative or not finite. Make the file again.")
    return ImportanceMatrix(Path(file).name, hashlib.sha256(data).hexdigest(), sums, data)


def _read_current(store: Store, file: str, data: bytearray) -> dict[str, Tensor]:
    header = read_gguf(store, file)
    tensors = {name: tensor for name, tensor in header.tensors.items() if name.endswith(_SUMS)}
    if header.truncated or any(tensor.kind != "F32" for tensor in tensors.values()):
        raise ValueError(file)
    return {
        name.removesuffix(_SUMS): torch.from_numpy(np.frombuffer(data, "<f4", tensor.nbytes // 4, tensor.start))
        for name, tensor in tensors.items()
    }


def _read_older(file: BytesIO) -> dict[str, Tensor]:
    def count() -> int:
        return int(struct.unpack("<I", file.read(4))[0])

    sums = {}
    for _ in range(count()):
        name = file.read(count()).decode()
        count()  # The calls, by which the sums were multiplied.
        values = count()
        sums[name] = torch.from_numpy(np.frombuffer(file.read(4 * values), "<f4", values).copy())
    return sums


def write_importance(
    path: Path, diagonals: Mapping[str, Tensor], layout: Layout, inventory: Inventory, text: str, shape: torch.Size
) -> None:
    """Write the diagonals [matrices, columns] of input groups, which were measured on windows of this shape."""
    writer = GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [text])
    writer.add_uint32("imatrix.chunk_count", shape[0])
    writer.add_uint32("imatrix.chunk_size", shape[1])
    for name, stored in layout.tensors.items():
        diagonal = diagonals.get(inventory.weights[stored.parts[0].weight].input_group) if stored.parts else None
        if diagonal is None:
            continue
        columns = stored.parts[0].columns
        ordered = diagonal if columns is None else diagonal[:, torch.from_numpy(columns)]
        writer.add_tensor(name + _SUMS, (ordered * shape.numel()).contiguous().numpy())
        writer.add_tensor(f"{name}.counts", np.full((len(ordered), 1), shape.numel(), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
