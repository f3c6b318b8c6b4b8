"""Pieces of far files, kept in a folder within a number of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from pathlib import Path

from bitwright.store.files import PIECE_BYTES

#: A file's number, and the chunk's within it.
Chunk = tuple[int, int]

#: The latest chunks stay in memory too, for a task that reads its experts twice when the disk has no room.
MEMORY_BYTES = 1 << 26

_CHUNKS, _LEAST_BYTES, _MOST_BYTES = 8192, 1 << 14, 1 << 24


def chunk_bytes(sizes: Mapping[str, int]) -> int:
    return min(_MOST_BYTES, max(_LEAST_BYTES, 1 << (sum(sizes.values()) // _CHUNKS).bit_length()))


class ChunkCache:
    """A job reads a model from end to end several times, so dropping the oldest chunk would never save a read.

    Instead, the latest `window` bytes serve the block in use, and the rest of the room keeps whatever reached it first.
    """

    def __init__(self, folder: Path, sizes: Mapping[str, int], fetch: Callable[[str, int, int], bytes]) -> None:
        self.size, self.room, self.window = chunk_bytes(sizes), 0, 0
        self._folder, self._sizes, self._fetch = folder, sizes, fetch
        self._numbers, self._lock = {file: n for n, file in enumerate(sizes)}, threading.Lock()
        self._recent: OrderedDict[Chunk, None] = OrderedDict()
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
        with self._lock:
            self.room, self.window = room, min(room, window)
            self._make_room(0)

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        for first in range(0, len(buffer), PIECE_BYTES):
            piece, at = buffer[first : first + PIECE_BYTES], start + first
            with self._lock:
                for place, data in self._pieces(file, at, at + len(piece)):
                    piece[place - at : place - at + len(data)] = data

    def _pieces(self, file: str, start: int, stop: int) -> Iterator[tuple[int, bytes | memoryview]]:
        """Those that are here come first, since fetching the others may push them out."""
        number, size, lacking = self._numbers[file], self.size, []
        for index in range(start // size, -(-stop // size)):
            if (chunk := (number, index)) in self._recent:
                self._recent.move_to_end(chunk)
            elif chunk not in self._kept and chunk not in self._in_memory:
                lacking.append(index)
                continue
            first = max(start, index * size)
            if chunk in self._in_memory:
                yield first, memoryview(self._in_memory[chunk])[first - index * size : stop - index * size]
                continue
            with self._path(chunk).open("rb") as held:
                held.seek(first - index * size)
                yield first, held.read(min(stop, (index + 1) * size) - first)
        for _, neighbours in groupby(enumerate(lacking), lambda pair: pair[1] - pair[0]):
            indexes = [index for _, index in neighbours]
            at = indexes[0] * size
            data = memoryview(self._fetch(file, at, min(self._sizes[file] - at, len(indexes) * size)))
            for index in indexes:
                self._add((number, index), data[index * size - at :][:size])
            yield max(start, at), data[max(0, start - at) : stop - at]

    def _add(self, chunk: Chunk, data: memoryview) -> None:
        self._in_memory[chunk] = bytes(data)
        while len(self._in_memory) * self.size > MEMORY_BYTES:
            self._in_memory.popitem(last=False)
        if self.window >= self.size:
            self._make_room(1)
            self._path(chunk).write_bytes(data)
            self._recent[chunk] = None

    def _make_room(self, chunks: int) -> None:
        recent = self.window // self.size
        while len(self._recent) + chunks > recent:
            self._kept[self._recent.popitem(last=False)[0]] = None
        while len(self._kept) > self.room // self.size - recent:
            self._path(self._kept.popitem()[0]).unlink(missing_ok=True)

    def _path(self, chunk: Chunk) -> Path:
        return self._folder / f"{chunk[0]}-{chunk[1]}.chunk"
