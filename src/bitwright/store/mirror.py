"""Give a worker on another machine the job's source and work folder.

A `Mirror` on the worker asks for whatever a task opens, and sends back what it saves. A `Host` in the caller's process
answers.
"""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from bitwright.store.chunks import ChunkCache
from bitwright.store.files import PIECE_BYTES, LocalStore, Range, Span, Store
from bitwright.store.scratch import commit
from bitwright.store.stream import StreamedStore
from bitwright.store.watched import WatchedStore

#: This function calls the method of `Host` that its first argument names, with its other arguments.
Ask = Callable[..., Any]

_STAMP_BYTES = 64  # A work file's checksum lies within its first bytes.
_DRAFT = ".partial"

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # Before Python 3.12, only the concrete class can be subclassed.


class Host:
    """A host answers one worker's requests. Work files are named by their paths within the work folder."""

    def __init__(self, work: Path) -> None:
        self._work = work
        self._stores: dict[int, Store] = {}
        self._draft = f"{secrets.token_hex(4)}{_DRAFT}"
        self._unfinished: set[Path] = set()

    def name(self, item: Path | Store) -> tuple[Any, ...] | None:
        """Return the reference that `Mirror.find` takes, or None for a path outside the work folder."""
        if isinstance(item, Path):
            inside = item.absolute().is_relative_to(self._work)
            return ("path", item.absolute().relative_to(self._work).as_posix()) if inside else None
        self._stores[id(item)] = item
        if isinstance(item, StreamedStore):
            return "store", id(item), item.name, item.revision, item.listing(), item.sizes, None
        assert isinstance(item, LocalStore)
        item.check_unchanged()  # The times below must be those of the files that were hashed.
        folder = item.folder.absolute()
        sizes = {file: (folder / file).stat().st_size for file in item.all_files() if file.endswith(".safetensors")}
        local_copy = (str(folder), _times(folder, sizes))
        return "store", id(item), item.name, item.revision, item.listing(), sizes, local_copy

    def stamp(self, name: str) -> tuple[int, bytes] | None:
        """Return what identifies a work file's content, or None if the file is absent."""
        return _stamp(self._work / name)

    def download(self, name: str, start: int) -> bytes:
        """Return one piece of a work file."""
        with (self._work / name).open("rb") as file:
            file.seek(start)
            return file.read(PIECE_BYTES)

    def upload(self, name: str, start: int, data: bytes, last: bool) -> None:
        """Append one piece to a work file's draft, and commit the draft after the `last` piece."""
        draft = self._work / f"{name}.{self._draft}"
        self._unfinished.add(draft)
        with draft.open("ab" if start else "wb") as file:
            file.write(data)
        if last:
            commit(draft, self._work / name)
            self._unfinished.remove(draft)

    def remove(self, name: str) -> None:
        """Remove a work file, if it exists."""
        (self._work / name).unlink(missing_ok=True)

    def read_range(self, store: int, file: str, start: int, length: int) -> Span | None:
        """Read part of a file of the store whose key `name` gave out."""
        return self._stores[store].read_range(file, start, length)

    def read(self, store: int, file: str) -> bytes | None:
        """Read a small file of the store whose key `name` gave out."""
        return self._stores[store].read(file)

    def fetch(self, store: int, file: str, start: int, length: int) -> bytes:
        """Return exactly these bytes of a shard, through whatever cache and checks its store has."""
        data = bytearray(length)
        self._stores[store].read_into(file, start, memoryview(data))
        return bytes(data)

    def close(self) -> None:
        """Remove the drafts of the uploads that never finished."""
        for draft in self._unfinished:
            draft.unlink(missing_ok=True)


class Mirror:
    """A mirror holds a worker's copies. Between tasks it keeps the weights, and only the last task's work files."""

    def __init__(self, ask: Ask, max_disk: int | None, token: str) -> None:
        """A worker that takes the place of a dead one has its `token`, and clears what that left."""
        self.ask = ask
        self._max_disk = max_disk
        self._folder = Path(tempfile.gettempdir(), f"bitwright-worker-{token}")
        self.close()
        self._folder.mkdir(mode=0o700)
        self.work = self._folder / "work"
        self._path = type("MirroredPath", (_MirroredPath,), {"mirror": self})
        self._stores: dict[int, Store] = {}
        #: The work files that the present task has used, whose copies are up to date.
        self._current: set[Path] = set()

    def find(self, kind: str, *name: Any) -> Path | Store:
        """Return the path or the store that stands in for a reference from `Host.name`."""
        if kind == "path":
            path: Path = self._path(self.work, *name)
            return path
        key = name[0]
        if key not in self._stores:
            self._stores[key] = self._store(*name)
        return self._stores[key]

    @contextmanager
    def step(self) -> Iterator[None]:
        """Enclose one task, and afterwards remove the work files that it did not use."""
        self._current.clear()
        yield
        for file in self.work.rglob("*"):
            if file.is_file() and file not in self._current:
                file.unlink()

    def refresh(self, path: Path) -> None:
        """Bring the copy of a work file up to date, once for each task."""
        if path in self._current:
            return
        name = path.relative_to(self.work).as_posix()
        stamp = self.ask("stamp", name)
        if stamp != _stamp(path):
            path.unlink(missing_ok=True)
            if stamp:
                draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}{_DRAFT}")
                with draft.open("wb") as file:
                    file.writelines(self.ask("download", name, start) for start in range(0, stamp[0], PIECE_BYTES))
                draft.replace(path)
        self._current.add(path)

    def send(self, path: Path) -> None:
        """Upload a work file that a task has saved."""
        name = path.relative_to(self.work).as_posix()
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, PIECE_BYTES):
                is_last = start + PIECE_BYTES >= size
                self.ask("upload", name, start, file.read(PIECE_BYTES), is_last)
        self._current.add(path)

    def close(self) -> None:
        """Remove all of this worker's copies."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _store(
        self, key: int, name: str, revision: str | None, listing: list[str], sizes: dict[str, int], local_copy: Any
    ) -> Store:
        """Open the caller's folder if this machine has the same files at that path, or else mirror it."""
        if local_copy:
            folder, callers_times = local_copy
            # The files are watched before their times are compared, so that no change can fall in between.
            shared = WatchedStore(Path(folder), name, revision).on_disk(sizes)
            if _times(shared.folder, sizes) == callers_times:
                return shared
        store = _MirroredStore(self.ask, key, name, revision, listing, sizes, self._folder / str(key))
        room = min(self._max_disk or sum(sizes.values()) * 2, shutil.disk_usage(self._folder).free // 4)
        store.cache.resize(room, room // 4)
        return store


class _MirroredPath(_Path):
    """This path forwards to the host the operations that `scratch.py` uses. A draft stays here until renamed."""

    mirror: ClassVar[Mirror]

    def exists(self, **_options: Any) -> bool:
        return self.mirror.ask("stamp", self._name) is not None

    def open(self, *args: Any, **kwargs: Any) -> Any:
        Path(self.parent).mkdir(parents=True, exist_ok=True)
        if self.suffix != _DRAFT:
            self.mirror.refresh(Path(self))
        return Path(self).open(*args, **kwargs)

    def replace(self, target: Any) -> Any:
        self.mirror.send(Path(self).replace(Path(target)))
        return target

    def unlink(self, missing_ok: bool = False) -> None:
        Path(self).unlink(missing_ok=True)
        if self.suffix != _DRAFT:
            self.mirror.ask("remove", self._name)

    @property
    def _name(self) -> str:
        return Path(self).relative_to(self.mirror.work).as_posix()


class _MirroredStore(Store):
    """This store reads the caller's source through the host, and caches chunks of its weights."""

    def __init__(
        self, ask: Ask, key: int, name: str, revision: str | None, files: list[str], sizes: dict[str, int], folder: Path
    ) -> None:
        super().__init__(name, revision)
        self._ask = ask
        self._key = key
        self._files = files
        self._folder = folder
        self.cache = ChunkCache(folder, sizes, lambda *place: ask("fetch", key, *place))

    def listing(self) -> list[str]:
        return self._files

    def locate(self, file: str) -> str:
        return f"{self.name}/{file}"

    def read(self, file: str) -> bytes | None:
        data: bytes | None = self._ask("read", self._key, file)
        return data

    def read_range(self, file: str, start: int, length: int) -> Span | None:
        span: Span | None = self._ask("read_range", self._key, file, start, length)
        return span

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        self.cache.read_into(file, start, buffer)

    def prefetch(self, ranges: Sequence[Range], *, idle: bool) -> None:
        super().prefetch(ranges, idle=2 * sum(length for _, _, length in ranges) < self.cache.window)

    def on_disk(self, files: Iterable[str]) -> LocalStore:
        for file in files:
            if not (self._folder / file).exists():
                self._copy(file)
        return LocalStore(self._folder, self.name, self.revision)

    def _copy(self, file: str) -> None:
        """Download a whole file, if the source has it."""
        probe = self.read_range(file, 0, 1)
        if not probe:
            return
        path = self._folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as copy:
            spans = (self.read_range(file, start, PIECE_BYTES) for start in range(0, probe.file_size, PIECE_BYTES))
            copy.writelines(span.data for span in spans if span)


def _stamp(path: Path) -> tuple[int, bytes] | None:
    """Return a work file's size and its first bytes, which hold its checksum, or None if it is absent."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return path.stat().st_size, file.read(_STAMP_BYTES)


def _times(folder: Path, files: Iterable[str]) -> list[tuple[int, int] | None]:
    """Return each file's size and modification time, or None for one that is absent."""
    found = ((folder / file).stat() if (folder / file).is_file() else None for file in files)
    return [(status.st_size, status.st_mtime_ns) if status else None for status in found]
