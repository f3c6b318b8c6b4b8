"""A checkpoint on a server, whose weights are fetched as they are needed and dropped again."""

import hashlib
import json
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from bitwright.errors import BitwrightError
from bitwright.store.chunks import ChunkCache, chunk_bytes
from bitwright.store.files import PIECE_BYTES, LocalStore, Range, Span, Store
from bitwright.store.layout import Checkpoint
from bitwright.store.scratch import Saved, is_intact, save_with_notes

_REQUEST_BYTES, _CONCURRENT_REQUESTS = 1 << 23, 8


class StreamedStore(Store):
    """Its small files are on disk. Until it is opened in a work folder, each read of a weight goes to the server.

    From then on, a file is first read in order, which gives its SHA-256 and a checksum for each chunk. Later reads are
    held to those.
    """

    is_on_disk = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.store.name, checkpoint.store.revision)
        self._server, self._side = checkpoint.store, checkpoint.on_disk(weights=False).store
        self.sizes = {file: shard.size for file, shard in checkpoint.shards.items()}
        self.chunk_bytes = chunk_bytes(self.sizes)
        headers = [(file, shard.size, shard.header_sha256) for file, shard in checkpoint.shards.items()]
        self._key = hashlib.sha256(json.dumps([self.name, self.revision, headers]).encode()).hexdigest()[:20]
        self._cache: ChunkCache | None = None
        self._block, self._scanning = 0, threading.Lock()
        self._checksums: dict[str, list[int]] = {file: [] for file in self.sizes}
        self._running = {file: hashlib.sha256() for file in self.sizes}
        self._hashes: dict[str, str] = {}

    def folder_in(self, work: Path) -> Path:
        return work / f"source-{self._key}"

    def open(self, work: Path, block: int) -> None:
        """`block` is the most bytes that are in use together."""
        self._folder, self._block = self.folder_in(work), block
        self._cache = ChunkCache(self._folder, self.sizes, self._fetch)
        for file in self.sizes:
            if (path := self._record(file)).exists() and is_intact(path):
                self._hashes[file], self._checksums[file] = Saved(path).notes()
        self._cache.adopt(self._matches)

    def resize(self, room: int) -> None:
        """The window holds the next block too, unless that would take much from what is kept for later passes."""
        if self._cache:
            block = self._block + 4 * self.chunk_bytes
            self._cache.resize(room, 2 * block if 8 * block <= room else block)

    def listing(self) -> list[str]:
        return sorted({*(self._side.listing() or ()), *self.sizes})

    def holds(self, file: str) -> bool:
        return self._side.holds(file)

    def locate(self, file: str) -> str:
        return (self._server if file in self.sizes else self._side).locate(file)

    def read(self, file: str) -> bytes | None:
        return self._side.read(file)

    def read_range(self, file: str, start: int, length: int) -> Span | None:
        return (self._server if file in self.sizes else self._side).read_range(file, start, length)

    def on_disk(self, files: Iterable[str]) -> LocalStore:
        return self._server.on_disk(files)

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        if not self._cache:
            self._server.read_into(file, start, buffer)
            return
        self._scan(file, start)
        self._cache.read_into(file, start, buffer)

    def prefetch(self, ranges: Sequence[Range], *, idle: bool) -> None:
        super().prefetch(ranges, idle=bool(self._cache and self._cache.window > 2 * self._block))

    def sha256(self, file: str) -> str | None:
        if self._cache and file in self.sizes:
            self._scan(file, self.sizes[file])
        return self._hashes.get(file) or self._server.sha256(file)

    def _scan(self, file: str, stop: int) -> None:
        """Read what has not been seen before that place."""
        assert self._cache
        with self._scanning:
            while (seen := len(self._checksums[file]) * self.chunk_bytes) < stop:
                self._cache.read_into(file, seen, memoryview(bytearray(min(PIECE_BYTES, stop - seen))))

    def _fetch(self, file: str, start: int, length: int) -> bytes:
        data = bytearray(length)
        view, checksums = memoryview(data), self._checksums[file]
        firsts = range(0, length, _REQUEST_BYTES)
        with ThreadPoolExecutor(min(len(firsts), _CONCURRENT_REQUESTS)) as pool:
            list(pool.map(lambda at: self._server.read_into(file, start + at, view[at : at + _REQUEST_BYTES]), firsts))
        for at in range(0, length, self.chunk_bytes):
            chunk = view[at : at + self.chunk_bytes]
            if start + at == len(checksums) * self.chunk_bytes:
                checksums.append(xxhash.xxh3_64_intdigest(chunk))
                self._running[file].update(chunk)
                if start + at + len(chunk) == self.sizes[file]:
                    self._finish(file)
            elif not self._matches(file, start + at, chunk):
                raise self._spoilt(file, "has changed since it was first read, or was damaged on the way")
        return bytes(data)

    def _finish(self, file: str) -> None:
        digest = self._running[file].hexdigest()
        if self._server.sha256(file) not in (None, digest):
            raise self._spoilt(file, "does not have the SHA-256 that the Hub states")
        self._hashes[file] = digest
        save_with_notes({}, [digest, self._checksums[file]], self._record(file))

    def _matches(self, file: str, start: int, chunk: bytes | memoryview) -> bool:
        index = start // self.chunk_bytes
        return self._checksums[file][index : index + 1] == [xxhash.xxh3_64_intdigest(chunk)]

    def _spoilt(self, file: str, fault: str) -> BitwrightError:
        for saved in (self._record(file), *self._folder.glob("checked-*")):
            saved.unlink(missing_ok=True)
        return BitwrightError(
            f"{self.locate(file)} {fault}. Check the server and any proxy; the same command then reads it anew."
        )

    def _record(self, file: str) -> Path:
        return self._folder / f"{list(self.sizes).index(file)}.hashes"
