"""Put together the tensors that hold rows of several weights, which are rounded and written one at a time."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from bitwright.formats.format import Writer
from bitwright.formats.gguf.layout import Layout, Place, Stored
from bitwright.store.tensors import raw_bytes

_PIECE_BYTES = 1 << 24


class Arrivals:
    """Tells when a tensor is whole, from the keys of its parts."""

    def __init__(self, layout: Layout) -> None:
        self.places = {p.key: p for own in layout.places.values() for p in own if len(p.stored.parts) > 1}
        self._waiting = set(self.places)

    def completes(self, key: str) -> str | None:
        """The name of the tensor that needed only this part."""
        if key not in self.places:
            return key
        self._waiting.remove(key)
        stored = self.places[key].stored
        return None if any(Place(stored, i).key in self._waiting for i in range(len(stored.parts))) else stored.name


class Joining:
    """Parts wait in files until the last has come."""

    def __init__(self, writer: Writer, layout: Layout, stacks: set[str], folder: Path) -> None:
        self._writer, self._stacks, self._folder, self._arrivals = writer, stacks, folder, Arrivals(layout)

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        for key, pieces in tensors.items():
            if place := self._arrivals.places.get(key):
                with (self._folder / key).open("wb") as file:
                    file.writelines(raw_bytes(piece.contiguous()) for piece in pieces)
            if name := self._arrivals.completes(key):
                self._writer.add({name: self._joined(place.stored) if place else pieces})

    def finish(self) -> None:
        self._writer.finish()

    def _joined(self, stored: Stored) -> Iterator[Tensor]:
        """In a stack, each expert has its rows of every part."""
        paths = [self._folder / Place(stored, number).key for number in range(len(stored.parts))]
        experts = stored.shape[0] if stored.parts[0].weight in self._stacks else 1
        with ExitStack() as stack:
            files = [(stack.enter_context(path.open("rb")), path.stat().st_size // experts) for path in paths]
            for file, size in files * experts:
                for start in range(0, size, _PIECE_BYTES):
                    yield torch.frombuffer(bytearray(file.read(min(_PIECE_BYTES, size - start))), dtype=torch.uint8)
        for path in paths:
            path.unlink()
