"""GGUF files. Tensors are spooled as they come, and get their header once all are known."""

import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType
from torch import Tensor

from bitwright.codecs.ggml import type_bytes
from bitwright.formats.format import Contents
from bitwright.model.inventory import Inventory
from bitwright.store.tensors import raw_bytes

FILE = "model.gguf"
#: The name of the model's spool in the output folder.
SPOOL = "spool"

_ALIGNMENT = 32

AddMetadata = Callable[[GGUFWriter], None]


class Listed(NamedTuple):
    """A tensor as the header lists it: with its ggml type, and its shape in PyTorch's order."""

    name: str
    kind: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return type_bytes(self.kind, math.prod(self.shape))


class Spool:
    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        with self._path.open("ab") as file:
            for pieces in tensors.values():
                file.writelines(raw_bytes(piece.contiguous()) for piece in pieces)
                file.write(bytes(-file.tell() % _ALIGNMENT))

    def finish(self) -> None:
        pass


def write_language_model(
    contents: Contents, inventory: Inventory, architecture: str, add_metadata: AddMetadata, tensors: Sequence[Listed]
) -> None:
    """Turn the output's spool into its model, with the labels that people see."""
    kinds = Counter[str]()
    for tensor in tensors:
        kinds[tensor.kind] += math.prod(tensor.shape)
    commonest = kinds.most_common(1)[0][0]
    labels = (f"MOSTLY_{commonest}_M", f"MOSTLY_{commonest}", "ALL_F32")

    def add_all(writer: GGUFWriter) -> None:
        add_metadata(writer)
        writer.add_file_type(next(LlamaFileType[label] for label in labels if label in LlamaFileType.__members__))
        writer.add_quantization_version(GGML_QUANT_VERSION)

    write_gguf(contents.folder / FILE, architecture, add_all, tensors, contents.folder / SPOOL)


def write_gguf(
    path: Path, architecture: str, add_metadata: AddMetadata, tensors: Sequence[Listed], spool: Path
) -> None:
    """Put a header before the spooled tensors, which `tensors` lists in the same order. The spool is used up."""
    writer = GGUFWriter(path, architecture)
    add_metadata(writer)
    for tensor in tensors:
        writer.add_tensor_info(
            tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, GGMLQuantizationType[tensor.kind]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file, spool.open("rb") as data:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        shutil.copyfileobj(data, file, 1 << 22)
    spool.unlink()
