"""Watch a user's folder, whose files may be saved over while a job reads them."""

import hashlib
import threading
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from bitwright.errors import BitwrightError, SourceChangedError
from bitwright.store.files import LocalStore, Span
from bitwright.store.known_files import CARD_FILE

Result = TypeVar("Result")


class _Status(NamedTuple):
    """This is what the file system says about a file. It has no inode number, since network mounts renumber them."""

    size: int
    modified: int
    #: The time of the last change of any kind, which no program can set back.
    changed: int
    #: The mode, owner, group and number of links. A change of these moves that time too.
    attributes: tuple[int, ...]


class WatchedStore(LocalStore):
    """Each read returns bytes of the file as it was first seen, or raises `SourceChangedError`.

    So whatever is computed from this store, and saved under its hashes, comes from one version of the model.
    """

    def __init__(self, folder: Path, name: str | None = None, revision: str | None = None) -> None:
        super().__init__(folder, name, revision)
        self._statuses: dict[str, _Status] = {}
        self._digests: dict[str, str] = {}
        self._checking = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        seen = {"_statuses": dict(self._statuses), "_digests": dict(self._digests)}
        return WatchedStore, (self.folder.absolute(), self.name, self.revision), seen

    def read_range(self, file: str, start: int, length: int) -> Span | None:
        return self._guarded(file, partial(super().read_range, file, start, length))

    def read(self, file: str) -> bytes | None:
        data = super().read(file)
        if data is not None:
            self._digests.setdefault(file, hashlib.sha256(data).hexdigest())
        return data

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        self._guarded(file, partial(super().read_into, file, start, buffer))

    def sha256(self, file: str) -> str:
        self._digests[file] = self._guarded(file, partial(super().sha256, file))
        return self._digests[file]

    def on_disk(self, files: Iterable[str]) -> LocalStore:
        """Watch these files from now on, since the caller may read them by their paths."""
        for file in files:
            self._confirm(file)
        return self

    def check_unchanged(self) -> None:
        for file in list(self._statuses):
            self._confirm(file)

    def _guarded(self, file: str, read: Callable[[], Result]) -> Result:
        """Read again if the file was touched meanwhile, even though it proves to have the same content."""
        while True:
            before = self._confirm(file)
            try:
                result = read()
            except (BitwrightError, OSError):
                self._confirm(file)  # If the file has changed, that is the better explanation.
                raise
            if self._confirm(file) == before:
                return result

    def _confirm(self, file: str) -> _Status | None:
        """Return a file's present status, or raise `SourceChangedError` if its content has changed."""
        if file == CARD_FILE:  # People edit their card while they wait. Only its licence is read, at the start.
            return None
        status = self._status(file)
        if status == self._statuses.get(file):
            return status
        with self._checking:
            status = self._status(file)
            first = self._statuses.get(file, status)
            if status != first and not (status and first and self._has_same_content(file, first, status)):
                raise SourceChangedError.of(self.locate(file))
            if status:
                self._statuses[file] = status
        return status

    def _has_same_content(self, file: str, first: _Status, now: _Status) -> bool:
        """Compare a file with its known hash. Without one, accept only a change of its attributes."""
        if now.size != first.size:
            return False
        if file in self._digests:
            return super().sha256(file) == self._digests[file]
        return now.modified == first.modified and now.attributes != first.attributes

    def _status(self, file: str) -> _Status | None:
        try:
            found = (self.folder / file).stat()
        except OSError:
            return None
        attributes = (found.st_mode, found.st_uid, found.st_gid, found.st_nlink)
        return _Status(found.st_size, found.st_mtime_ns, found.st_ctime_ns, attributes)
