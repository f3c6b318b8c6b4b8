"""A folder of files that can be read by byte range."""

import hashlib
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from bitwright.errors import BitwrightError

MAX_SMALL_FILE_BYTES = 256_000_000  # configs, indexes, tokenizers

_IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([^/]+)(/.+)?$")


class Span(NamedTuple):
    """Bytes from a file, fewer than asked for if the file ends first."""

    data: bytes
    file_size: int
    status: int | None = None
    content_range: str | None = None


def is_inside(name: str) -> bool:
    """Whether a file name from a stranger's index stays within its folder on every platform."""
    path = PurePosixPath(name)
    plain = name.isprintable() and "\\" not in name and ":" not in name
    return plain and bool(path.parts) and not path.is_absolute() and ".." not in path.parts


class Store(ABC):
    """Where a checkpoint's files are. Safe to read from several threads."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self.bytes_read = 0
        self._lock = threading.Lock()

    def listing(self) -> list[str] | None:
        """The files at the top level, or None where they cannot be listed."""
        return None

    def all_files(self) -> list[str]:
        """The files at any depth, where they can be listed."""
        return []

    @abstractmethod
    def read_range(self, file: str, start: int, length: int) -> Span | None:
        """Part of a file, or None if there is no such file."""

    @abstractmethod
    def read(self, file: str) -> bytes | None:
        """All of a small file, or None if there is no such file."""

    @abstractmethod
    def locate(self, file: str) -> str:
        """A file's path or URL."""

    def exists(self, file: str) -> bool:
        return file in (self.listing() or ())

    def sha256(self, file: str) -> str | None:
        """A whole file's hash, where it can be had without a download."""
        return None

    def on_disk(self, files: Iterable[str]) -> "LocalStore":
        """A local folder that holds these files, downloaded if need be."""
        raise BitwrightError(f"{self.name} can only be audited or inspected by URL. Download it and name the folder.")

    def _count(self, data: bytes) -> bytes:
        with self._lock:
            self.bytes_read += len(data)
        return data

    def _check_small(self, file: str, size: int) -> None:
        if size > MAX_SMALL_FILE_BYTES:
            raise BitwrightError(
                f"{self.locate(file)} is over {MAX_SMALL_FILE_BYTES:,} bytes. Check that it is genuine."
            )


class LocalStore(Store):
    def __init__(self, folder: Path, name: str | None = None, revision: str | None = None) -> None:
        resolved = folder.resolve()
        if name is None and (cached := _IN_HUB_CACHE.search(resolved.as_posix())):
            name, revision = cached[1].replace("--", "/") + (cached[3] or ""), cached[2]
        super().__init__(name or resolved.name, revision)
        self.folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStore, (self.folder.absolute(), self.name, self.revision)

    def listing(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir() if path.is_file())

    def all_files(self) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())

    def read_range(self, file: str, start: int, length: int) -> Span | None:
        path = self.folder / file
        try:
            if not path.is_file():
                return None
            with path.open("rb") as handle:
                size = handle.seek(0, 2)
                handle.seek(min(start, size))
                return Span(self._count(handle.read(max(0, min(length, size - start)))), size)
        except OSError as error:
            raise BitwrightError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error

    def read(self, file: str) -> bytes | None:
        probe = self.read_range(file, 0, 0)
        if probe is None:
            return None
        self._check_small(file, probe.file_size)
        span = self.read_range(file, 0, probe.file_size)
        return span.data if span else None

    def locate(self, file: str) -> str:
        return str(self.folder / file)

    def sha256(self, file: str) -> str:
        with (self.folder / file).open("rb") as handle:
            return hashlib.file_digest(handle, "sha256").hexdigest()

    def on_disk(self, files: Iterable[str]) -> "LocalStore":
        return self
