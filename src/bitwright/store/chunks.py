"""Cache chunks of remote files in a folder, within a limit on its size."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from pathlib import Path

from bitwright.store.files import PIECE_BYTES

#: A chunk is known by its file's number and its index within that file.
Chunk = tuple[int, int]

#: The latest chunks stay in memory too, for a task that reads its experts twice when the disk has no room.
MEMORY_BYTES = 1 << 26

_CHUNKS = 8192
_LEAST_BYTES = 1 << 14
_MOST_BYTES = 1 << 24


def chunk_bytes(sizes: Mapping[str, int]) -> int:
    """Return the chunk size for files of these sizes: a power of two that gives about _CHUNKS chunks, within limits."""
    power_of_two = 1 << (sum(sizes.values()) // _CHUNKS).bit_length()
    return min(_MOST_BYTES, max(_LEAST_BYTES, power_of_two))


class ChunkCache:
    """This cache keeps chunks on disk within `room` bytes, and calls `fetch` for those that it lacks.

    A job reads a model from end to end several times, so dropping the oldest chunk would never save a read. Instead,
    the latest `window` bytes serve the block in use, and the rest of the room keeps whatever reached it first.
    """

    def __init__(self, folder: Path, sizes: Mapping[str, int], fetch: Callable[[str, int, int], bytes]) -> None:
        self.size = chunk_bytes(sizes)
        self.room = 0
        self.window = 0
        self._folder = folder
        self._sizes = sizes
        self._fetch = fetch
        self._numbers = {file: number for number, file in enumerate(sizes)}
        self._lock = threading.Lock()
        #: The chunks in the window, with the least recently used first.
        self._recent: OrderedDict[Chunk, None] = OrderedDict()
        #: The chunks in the rest of the room. The last to arrive is the first to go.
        self._kept: dict[Chunk, None] = {}
        self._in_memory: OrderedDict[Chunk, bytes] = OrderedDict()
        folder.mkdir(exist_ok=True)

    def adopt(self, sound: Callable[[str, int, bytes], bool]) -> None:
        """Keep those of an earlier run's chunks that are `sound`, given their file and place."""
        files = list(self._sizes)
        for path in sorted(self._folder.glob("*.chunk")):
            number, index = map(int, path.stem.split("-"))
            if sound(files[number], index * self.size, path.read_bytes()):
                self._kept[number, index] = None
            else:
                path.unlink()

    def resize(self, room: int, window: int) -> None:
        """Set the limits in bytes, and remove the chunks that no longer fit."""
        with self._lock:
            self.room = room
            self.window = min(room, window)
            self._make_room(0)

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        """Fill a buffer with a file's bytes from `start` on."""
        for first in range(0, len(buffer), PIECE_BYTES):
            piece = buffer[first : first + PIECE_BYTES]
            piece_start = start + first
            with self._lock:
                for place, data in self._pieces(file, piece_start, piece_start + len(piece)):
                    offset = place - piece_start
                    piece[offset : offset + len(data)] = data

    def _pieces(self, file: str, start: int, stop: int) -> Iterator[tuple[int, bytes | memoryview]]:
        """Yield pairs (offset in the file, bytes) that cover a range.

        The cached chunks come first, since fetching the others may push them out.
        """
        number = self._numbers[file]
        lacking = []
        for index in range(start // self.size, -(-stop // self.size)):
            chunk = (number, index)
            if chunk in self._recent:
                self._recent.move_to_end(chunk)
            if chunk in self._recent or chunk in self._kept or chunk in self._in_memory:
                yield self._read_cached(chunk, start, stop)
            else:
                lacking.append(index)
        # Consecutive indexes lie at the same distance from their places in the list, and are fetched together.
        for _, neighbours in groupby(enumerate(lacking), lambda pair: pair[1] - pair[0]):
            indexes = [index for _, index in neighbours]
            first = indexes[0] * self.size
            length = min(self._sizes[file] - first, len(indexes) * self.size)
            data = memoryview(self._fetch(file, first, length))
            for index in indexes:
                offset = index * self.size - first
                self._add((number, index), data[offset : offset + self.size])
            yield max(start, first), data[max(0, start - first) : stop - first]

    def _read_cached(self, chunk: Chunk, start: int, stop: int) -> tuple[int, bytes | memoryview]:
        """Return the part of a cached chunk that lies within a range of its file, with that part's offset."""
        chunk_start = chunk[1] * self.size
        first = max(start, chunk_start)
        if chunk in self._in_memory:
            return first, memoryview(self._in_memory[chunk])[first - chunk_start : stop - chunk_start]
        with self._path(chunk).open("rb") as handle:
            handle.seek(first - chunk_start)
            return first, handle.read(min(stop, chunk_start + self.size) - first)

    def _add(self, chunk: Chunk, data: memoryview) -> None:
        self._in_memory[chunk] = bytes(data)
        while len(self._in_memory) * self.size > MEMORY_BYTES:
            self._in_memory.popitem(last=False)
        if self.window >= self.size:
            self._make_room(1)
            self._path(chunk).write_bytes(data)
            self._recent[chunk] = None

    def _make_room(self, chunks: int) -> None:
        """Make room for this many chunks in the window. Those that leave it are kept while the rest has room."""
        window_chunks = self.window // self.size
        while len(self._recent) + chunks > window_chunks:
            oldest, _ = self._recent.popitem(last=False)
            self._kept[oldest] = None
        while len(self._kept) > self.room // self.size - window_chunks:
            newest, _ = self._kept.popitem()
            self._path(newest).unlink(missing_ok=True)

    def _path(self, chunk: Chunk) -> Path:
        return self._folder / f"{chunk[0]}-{chunk[1]}.chunk"
