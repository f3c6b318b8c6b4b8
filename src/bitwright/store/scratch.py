"""Save and read the work folder's tensor files. Each is whole or absent, has a checksum, and is never mapped."""

import json
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import torch
import xxhash
from torch import Tensor

from bitwright.store.files import read_file_into
from bitwright.store.header import TensorInfo, encode_header, header_length, parse_header
from bitwright.store.pinned import pieces
from bitwright.store.tensors import DTYPE_NAMES, raw_bytes, read_tensor

# With this limit a slow disk holds the work up, and does not fill with files that wait to be removed.
_MOST_PENDING = 3
# The checksum is the header's first value. It covers the file's name and all its other bytes.
_CHECKSUM = "xxh3"
_DIGITS = 16
_CHECKSUM_AT = 8 + len(f'{{"__metadata__":{{"{_CHECKSUM}":"')
_READ_BYTES = 1 << 20
_NOTES = "notes"


def save_atomically(tensors: dict[str, Tensor], path: Path) -> None:
    """Save tensors in a file that appears whole or not at all.

    Two writers of one path, such as a worker and its replacement, each finish a whole file.
    """
    commit(_draft(tensors, path), path)


def save_with_notes(tensors: dict[str, Tensor], notes: Any, path: Path) -> None:
    """Save tensors atomically, together with `notes`, which may be any JSON value."""
    text = torch.frombuffer(bytearray(json.dumps(notes).encode()), dtype=torch.uint8)
    save_atomically(tensors | {_NOTES: text}, path)


def is_intact(path: Path) -> bool:
    """Return whether a file still holds what was saved under its name."""
    with path.open("rb") as file:
        digest = xxhash.xxh3_64(path.name.encode() + file.read(_CHECKSUM_AT))
        stated = file.read(_DIGITS)
        while data := file.read(_READ_BYTES):
            digest.update(data)
    return stated == digest.hexdigest().encode()


class Journal:
    """A journal makes saves and removals in order, in the background. After one fails, it makes no others."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._lock = Lock()
        self._steps: deque[Future[None]] = deque()
        self._failed = False

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._pool.shutdown()
        if not failure:
            self.wait()

    def save(self, tensors: dict[str, Tensor], path: Path) -> None:
        """Write a draft now, and commit it in its turn. The tensors may be changed as soon as this returns."""
        self._enqueue(partial(commit, _draft(tensors, path), path))

    def remove(self, path: Path) -> None:
        """Remove a file once the earlier steps have reached the disk."""
        self._enqueue(partial(path.unlink, missing_ok=True))

    def wait(self, pending: int = 0) -> None:
        """Wait until at most `pending` steps are left, and raise the error of any that failed."""
        with self._lock:
            while len(self._steps) > pending:
                self._steps.popleft().result()

    def _enqueue(self, step: Callable[[], None]) -> None:
        def take() -> None:
            if not self._failed:
                self._failed = True  # This stays set if the step raises.
                step()
                self._failed = False

        self.wait(_MOST_PENDING)
        self._steps.append(self._pool.submit(take))


def _draft(tensors: dict[str, Tensor], path: Path) -> Path:
    """Write tensors and their checksum to a temporary file beside `path`, and return that file."""
    tensors = dict(sorted(tensors.items(), key=lambda pair: -pair[1].element_size()))
    infos = {name: TensorInfo(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    header = encode_header(infos, {_CHECKSUM: "0" * _DIGITS})
    digest = xxhash.xxh3_64(path.name.encode() + header[:_CHECKSUM_AT] + header[_CHECKSUM_AT + _DIGITS :])
    try:
        with draft.open("wb") as file:
            file.write(header)
            for tensor in tensors.values():
                for data in _host_bytes(tensor.detach()):
                    digest.update(data)
                    file.write(data)
            file.seek(_CHECKSUM_AT)
            file.write(digest.hexdigest().encode())
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    return draft


def _host_bytes(tensor: Tensor) -> Iterable[memoryview]:
    if tensor.is_cuda:
        return pieces(tensor)
    return [raw_bytes(tensor.cpu().contiguous())]


def commit(draft: Path, path: Path) -> None:
    """Flush a draft to the disk, and give it its final name. A draft that cannot be committed is removed."""
    try:
        with draft.open("r+b") as file:
            os.fsync(file.fileno())  # Otherwise a power cut could leave the name without the data.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Saved:
    """This opens a work file by its header, and reads tensors on demand. It does not verify the checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            length = header_length(file.read(8), str(path))
            self.tensors = parse_header(file.read(length), str(path))

    def load(self, name: str, part: slice = slice(None), device: torch.device | None = None) -> Tensor:
        """Return a tensor, or a range of its first axis."""
        return read_tensor(partial(read_file_into, self.path), name, self.tensors[name], part, device)

    def notes(self) -> Any:
        """Return the notes that `save_with_notes` stored."""
        return json.loads(self.load(_NOTES).numpy().tobytes())

    def load_all(self, device: torch.device | None = None) -> dict[str, Tensor]:
        """Return every tensor by its name."""
        return {name: self.load(name, device=device) for name in self.tensors}
