"""Files of tensors in the work folder: whole or absent, and read without a memory map."""

import os
import secrets
from pathlib import Path

import torch
from torch import Tensor

from bitwright.checkpoint.header import TensorInfo, encode_header, header_length, parse_header
from bitwright.checkpoint.tensors import DTYPE_NAMES, raw_bytes, read_tensor


def save_atomically(tensors: dict[str, Tensor], path: Path) -> None:
    """Two writers of one path, such as a worker and its replacement, each finish a whole file."""
    tensors = dict(sorted(tensors.items(), key=lambda pair: -pair[1].element_size()))
    infos = {name: TensorInfo(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(encode_header(infos, {}))
            for tensor in tensors.values():
                file.write(raw_bytes(tensor.detach().cpu().contiguous()))
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name without the data
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Saved:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.tensors = parse_header(file.read(header_length(file.read(8), str(path))), str(path))

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        return read_tensor(self.path, name, self.tensors[name], part)

    def load_all(self, device: torch.device | None = None) -> dict[str, Tensor]:
        return {name: self.load(name).to(device) for name in self.tensors}
