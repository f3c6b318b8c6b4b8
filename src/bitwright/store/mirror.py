"""The source and the work folder of another machine. A `Mirror` asks for what a task opens, and a `Host` answers."""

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

#: Takes the name of a method of `Host`, and its arguments.
Ask = Callable[..., Any]

_STAMP_BYTES = 64  # a work file's checksum lies within these
_DRAFT = ".partial"

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # before Python 3.12, only this can be subclassed


class Host:
    """Serves one worker."""

    def __init__(self, work: Path) -> None:
        self._work, self._stores = work, dict[int, Store]()
        self._draft = f"{secrets.token_hex(4)}{_DRAFT}"
        self._unfinished: set[Path] = set()

    def name(self, own: Path | Store) -> tuple[Any, ...] | None:
        """What `Mirror.find` takes. None for a path outside the work folder."""
        if isinstance(own, Path):
            inside = own.absolute().is_relative_to(self._work)
            return ("path", own.absolute().relative_to(self._work).as_posix()) if inside else None
        self._stores[id(own)] = own
        if isinstance(own, StreamedStore):
            return "store", id(own), own.name, own.revision, own.listing(), own.sizes, None
        assert isinstance(own, LocalStore)
        own.check_unchanged()  # so that the times below are those of the files that were hashed
        folder = own.folder.absolute()
        sizes = {file: (folder / file).stat().st_size for file in own.all_files() if file.endswith(".safetensors")}
        return "store", id(own), own.name, own.revision, own.listing(), sizes, (str(folder), _times(folder, sizes))

    def stamp(self, name: str) -> tuple[int, bytes] | None:
        return _stamp(self._work / name)

    def download(self, name: str, start: int) -> bytes:
        with (self._work / name).open("rb") as file:
            file.seek(start)
            return file.read(PIECE_BYTES)

    def upload(self, name: str, start: int, data: bytes, last: bool) -> None:
        self._unfinished.add(draft := self._work / f"{name}.{self._draft}")
        with draft.open("ab" if start else "wb") as file:
            file.write(data)
        if last:
            commit(draft, self._work / name)
            self._unfinished.remove(draft)

    def remove(self, name: str) -> None:
        (self._work / name).unlink(missing_ok=True)

    def read_range(self, store: int, file: str, start: int, length: int) -> Span | None:
        return self._stores[store].read_range(file, start, length)

    def read(self, store: int, file: str) -> bytes | None:
        return self._stores[store].read(file)

    def fetch(self, store: int, file: str, start: int, length: int) -> bytes:
        self._stores[store].read_into(file, start, memoryview(data := bytearray(length)))
        return bytes(data)

    def close(self) -> None:
        for draft in self._unfinished:
            draft.unlink(missing_ok=True)


class Mirror:
    """Between tasks it keeps the weights that it has read, and the work files of the last task alone."""

    def __init__(self, ask: Ask, max_disk: int | None, token: str) -> None:
        """A worker that takes the place of a dead one has its `token`, and clears what that left."""
        self.ask, self._max_disk = ask, max_disk
        self._folder = Path(tempfile.gettempdir(), f"bitwright-worker-{token}")
        self.close()
        self._folder.mkdir(mode=0o700)
        self.work = self._folder / "work"
        self._path = type("MirroredPath", (_MirroredPath,), {"mirror": self})
        self._stores: dict[int, Store] = {}
        self._current: set[Path] = set()

    def find(self, kind: str, *name: Any) -> Path | Store:
        if kind == "path":
            path: Path = self._path(self.work, *name)
            return path
        if name[0] not in self._stores:
            self._stores[name[0]] = self._store(*name)
        return self._stores[name[0]]

    @contextmanager
    def step(self) -> Iterator[None]:
        self._current.clear()
        yield
        for file in self.work.rglob("*"):
            if file.is_file() and file not in self._current:
                file.unlink()

    def refresh(self, path: Path) -> None:
        if path in self._current:
            return
        name = path.relative_to(self.work).as_posix()
        if (stamp := self.ask("stamp", name)) != _stamp(path):
            path.unlink(missing_ok=True)
            if stamp:
                draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}{_DRAFT}")
                with draft.open("wb") as file:
                    file.writelines(self.ask("download", name, start) for start in range(0, stamp[0], PIECE_BYTES))
                draft.replace(path)
        self._current.add(path)

    def send(self, path: Path) -> None:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, PIECE_BYTES):
                name = path.relative_to(self.work).as_posix()
                self.ask("upload", name, start, file.read(PIECE_BYTES), start + PIECE_BYTES >= size)
        self._current.add(path)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _store(
        self, key: int, name: str, revision: str | None, listing: list[str], sizes: dict[str, int], there: Any
    ) -> Store:
        """The folder itself, where this machine has the same files at the same path."""
        if there:
            folder, callers_times = there
            shared = WatchedStore(Path(folder), name, revision).on_disk(sizes)  # watched before the times are compared
            if _times(shared.folder, sizes) == callers_times:
                return shared
        store = _MirroredStore(self.ask, key, name, revision, listing, sizes, self._folder / str(key))
        room = min(self._max_disk or sum(sizes.values()) * 2, shutil.disk_usage(self._folder).free // 4)
        store.cache.resize(room, room // 4)
        return store


class _MirroredPath(_Path):
    """Has what `scratch.py` needs. A draft stays here until it takes its name."""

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
    def __init__(
        self, ask: Ask, key: int, name: str, revision: str | None, files: list[str], sizes: dict[str, int], folder: Path
    ) -> None:
        super().__init__(name, revision)
        self._ask, self._key, self._files, self._folder = ask, key, files, folder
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
            if not (self._folder / file).exists() and (found := self.read_range(file, 0, 1)):
                (self._folder / file).parent.mkdir(parents=True, exist_ok=True)
                with (self._folder / file).open("wb") as copy:
                    spans = (self.read_range(file, at, PIECE_BYTES) for at in range(0, found.file_size, PIECE_BYTES))
                    copy.writelines(span.data for span in spans if span)
        return LocalStore(self._folder, self.name, self.revision)


def _stamp(path: Path) -> tuple[int, bytes] | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return path.stat().st_size, file.read(_STAMP_BYTES)


def _times(folder: Path, files: Iterable[str]) -> list[tuple[int, int] | None]:
    found = ((folder / file).stat() if (folder / file).is_file() else None for file in files)
    return [own and (own.st_size, own.st_mtime_ns) for own in found]
