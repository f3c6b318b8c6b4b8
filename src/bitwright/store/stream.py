"""Stream a checkpoint from a server, fetching its weights as they are needed and dropping them again."""

import hashlib
import json
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from bitwright.errors import SourceChangedError, UnreachableError
from bitwright.store.chunks import ChunkCache, chunk_bytes
from bitwright.store.files import PIECE_BYTES, LocalStore, Range, Span, Store
from bitwright.store.http import CONCURRENT_REQUESTS, HttpStore, Version
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.store.samples import Samples
from bitwright.store.scratch import Saved, is_intact, save_with_notes

_REQUEST_BYTES = 1 << 23
# These limits are enough for the norms that are needed before the first read in order reaches them.
_MOST_PREVIEWS = 16
_PREVIEW_BYTES = 1 << 18
_BLOCKS_TO_READ_AHEAD = 3


class StreamedStore(Store):
    """This store has its small files on disk, and its weights on a server.

    Until it is opened in a work folder, each read of a weight goes to the server. From then on, a file is first read in
    order, which gives its SHA-256 and a checksum for each chunk. Later reads must match those. What an earlier run
    fetched is reused only if the server vouches for it, by a commit or an ETag.
    """

    is_on_disk = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.store.name, checkpoint.store.revision)
        assert isinstance(checkpoint.store, HttpStore)
        self._server = checkpoint.store
        self._side = checkpoint.on_disk(weights=False).store
        self._shards = checkpoint.shards
        self.sizes = {file: shard.size for file, shard in checkpoint.shards.items()}
        self.chunk_bytes = chunk_bytes(self.sizes)
        headers = [(file, shard.size, shard.header_sha256) for file, shard in checkpoint.shards.items()]
        self._key = hashlib.sha256(json.dumps([self.name, self.revision, headers]).encode()).hexdigest()[:20]
        self._cache: ChunkCache | None = None
        self._block_bytes = 0
        self._scanning = threading.Lock()
        #: For each file, the checksums of the chunks that have been read in order so far.
        self._checksums: dict[str, list[int]] = {file: [] for file in self.sizes}
        self._running_hashes = {file: hashlib.sha256() for file in self.sizes}
        self._hashes: dict[str, str] = {}
        #: For each file, the small pieces that were fetched before the first read in order reached them, by offset.
        self._previews: dict[str, dict[int, bytes]] = {file: {} for file in self.sizes}
        #: For each file, the versions that are known to have the content that this job reads.
        self._versions = {file: {next(iter(self._server.versions(file)))} for file in self.sizes}
        self._samples: list[Samples] | None = None
        self._sampling = threading.Lock()

    def folder_in(self, work: Path) -> Path:
        """Return the folder that holds this source's chunks and hashes within a work folder."""
        return work / f"source-{self._key}"

    def open(self, work: Path, block: int) -> None:
        """Start caching chunks in a work folder. `block` is the most bytes that are in use together."""
        self._folder = self.folder_in(work)
        self._block_bytes = block
        self._cache = ChunkCache(self._folder, self.sizes, self._fetch)
        for file in self.sizes:
            if not self._adopt_record(file):
                self._forget(file)
        self._cache.adopt(self._matches)

    def _adopt_record(self, file: str) -> bool:
        """Take a file's hashes from an earlier run, if the server still has that version. Return whether it did."""
        path = self._record(file)
        if not (path.exists() and is_intact(path)):
            return False
        digest, checksums, *versions = Saved(path).notes()
        saved = {Version(*version) for version in versions}
        if not (self._server.is_immutable or (self._has_etag(file) and saved == self._server.versions(file))):
            return False
        self._hashes[file] = digest
        self._checksums[file] = checksums
        return True

    def check_unchanged(self) -> None:
        """Ask the server whether it still has this model. If it is down or the model has gone, none has replaced it."""
        if self._server.is_immutable:
            return
        with suppress(UnreachableError):
            if any(map(self._server.exists, (CONFIG, min(self.sizes)))):
                self._server.check_unchanged()
                for file in self.sizes:
                    self._check_header(file)
                for samples in self._samples or ():
                    samples.check_unchanged()
        for file in self.sizes:
            self._check_versions(file)

    def _check_header(self, file: str) -> None:
        """Read a shard's header again, unless its ETag vouches for it. Either request gives its present version."""
        probed = self._has_etag(file) and self._server.read_range(file, 0, 1)
        if probed and self._server.versions(file) <= self._versions[file]:
            return
        shard = self._shards[file]
        header = self._server.read_range(file, shard.header_start, shard.header_length)
        if not header or hashlib.sha256(header.data).hexdigest() != shard.header_sha256:
            raise SourceChangedError.of(self.locate(file))

    def _check_versions(self, file: str) -> None:
        """Read a file again if the server has stated a new version, as a touched file or a second mirror does too."""
        versions = self._server.versions(file)
        if versions <= self._versions[file]:
            return
        if file not in self._hashes:
            raise SourceChangedError.of(self.locate(file))
        size = self.sizes[file]
        for start in range(0, size, PIECE_BYTES):
            self._fetch(file, start, min(PIECE_BYTES, size - start))
        self._versions[file] |= versions

    def _has_etag(self, file: str) -> bool:
        """Return whether a file has an ETag. A date cannot vouch for it: it counts seconds, and survives copying."""
        return all(version.etag for version in self._server.versions(file))

    def _take_samples(self) -> None:
        """Sample every file that has no ETag, once, before any of the weights is used."""
        with self._sampling:
            if self._samples is None and not self._server.is_immutable:
                files = [file for file in self.sizes if not self._has_etag(file)]
                self._samples = [Samples(self._server, file, self._shards[file]) for file in files]

    def resize(self, room: int) -> None:
        """Let the cache take `room` bytes of disk, and size its window.

        The window holds the next block too, unless that would take much from what is kept for later passes. It then
        needs room for three: a block that was read ahead has been idle for longer than the one before it, and would
        otherwise be the first to go.
        """
        if self._cache:
            block = self._block_bytes + 4 * self.chunk_bytes
            window = _BLOCKS_TO_READ_AHEAD * block if 8 * block <= room else block
            self._cache.resize(room, window)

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
            self._take_samples()
            self._server.read_into(file, start, buffer)
            return
        if not self._preview(file, start, buffer):
            self._scan(file, start)
            self._cache.read_into(file, start, buffer)

    def prefetch(self, ranges: Sequence[Range], *, idle: bool) -> None:
        """Read ahead whenever the window has room, idle or not, since a download takes little of the processor."""
        has_room = bool(self._cache and self._cache.window > _BLOCKS_TO_READ_AHEAD * self._block_bytes)
        super().prefetch(ranges, idle=has_room)

    def sha256(self, file: str) -> str | None:
        if self._cache and file in self.sizes:
            self._scan(file, self.sizes[file])
        return self._hashes.get(file) or self._server.sha256(file)

    def _preview(self, file: str, start: int, buffer: memoryview) -> bool:
        """Fetch a small piece alone if it lies far past what has been read of its file, and return whether it did.

        The last norm lies at a file's end and is needed first. Reading up to it would fetch the whole file once more.
        """
        previews = self._previews[file]
        unread_before = start - len(self._checksums[file]) * self.chunk_bytes
        if unread_before <= self._block_bytes or len(buffer) > _PREVIEW_BYTES:
            return False
        if len(previews.get(start, b"")) == len(buffer):
            buffer[:] = previews[start]
            return True
        if start in previews or len(previews) >= _MOST_PREVIEWS:
            return False
        self._take_samples()
        self._server.read_into(file, start, buffer)
        previews[start] = bytes(buffer)
        return True

    def _check_previews(self, file: str, start: int, data: memoryview) -> None:
        """Check that the pieces that were fetched ahead match these bytes of their file, where they overlap."""
        for place, preview in list(self._previews[file].items()):
            first = max(start, place)
            stop = min(start + len(data), place + len(preview))
            if first < stop and data[first - start : stop - start] != preview[first - place : stop - place]:
                raise self._spoilt(file, "has changed since it was first read, or was damaged on the way")

    def _scan(self, file: str, stop: int) -> None:
        """Read a file in order up to `stop`, so that every chunk before that offset has its checksum."""
        assert self._cache
        with self._scanning:
            while True:
                seen = len(self._checksums[file]) * self.chunk_bytes
                if seen >= stop:
                    return
                length = min(PIECE_BYTES, stop - seen)
                self._cache.read_into(file, seen, memoryview(bytearray(length)))

    def _fetch(self, file: str, start: int, length: int) -> bytes:
        """Fetch whole chunks. The next unseen chunk is hashed, and any other must match its checksum."""
        self._take_samples()
        data = bytearray(length)
        view = memoryview(data)
        checksums = self._checksums[file]

        def request(offset: int) -> None:
            self._server.read_into(file, start + offset, view[offset : offset + _REQUEST_BYTES])

        offsets = range(0, length, _REQUEST_BYTES)
        with ThreadPoolExecutor(min(len(offsets), CONCURRENT_REQUESTS)) as pool:
            list(pool.map(request, offsets))
        self._check_previews(file, start, view)
        for at in range(0, length, self.chunk_bytes):
            chunk = view[at : at + self.chunk_bytes]
            if start + at == len(checksums) * self.chunk_bytes:
                checksums.append(xxhash.xxh3_64_intdigest(chunk))
                self._running_hashes[file].update(chunk)
                if start + at + len(chunk) == self.sizes[file]:
                    self._finish(file)
            elif not self._matches(file, start + at, chunk):
                raise self._spoilt(file, "has changed since it was first read, or was damaged on the way")
        return bytes(data)

    def _finish(self, file: str) -> None:
        """Check the hash of a file that has been read to its end, and save its hashes for a later run."""
        digest = self._running_hashes[file].hexdigest()
        if self._server.sha256(file) not in (None, digest):
            raise self._spoilt(file, "does not have the SHA-256 that the Hub states")
        self._hashes[file] = digest
        save_with_notes({}, [digest, self._checksums[file], *self._server.versions(file)], self._record(file))

    def _matches(self, file: str, start: int, chunk: bytes | memoryview) -> bool:
        """Return whether a chunk has the checksum noted for its offset. One without a checksum does not."""
        index = start // self.chunk_bytes
        return self._checksums[file][index : index + 1] == [xxhash.xxh3_64_intdigest(chunk)]

    def _forget(self, file: str) -> None:
        """Remove what says that a file was hashed, and that the model's values were checked."""
        for saved in (self._record(file), *self._folder.glob("checked-*")):
            saved.unlink(missing_ok=True)

    def _spoilt(self, file: str, fault: str) -> SourceChangedError:
        """Forget a file's saved hashes, and return the error that says what is wrong with the file."""
        self._forget(file)
        return SourceChangedError(
            f"{self.locate(file)} {fault}. Check the server and any proxy; the same command then reads it anew."
        )

    def _record(self, file: str) -> Path:
        """Return the path of the work file that holds a shard's hashes."""
        return self._folder / f"{list(self.sizes).index(file)}.hashes"
