"""Notice that a model was replaced on a server that does not say so, without fetching it all again."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from bitwright.errors import SourceChangedError
from bitwright.store.files import Range, Store
from bitwright.store.http import CONCURRENT_REQUESTS
from bitwright.store.layout import Shard

_SAMPLE_BYTES = 128


class Samples:
    """Samples are a few bytes from the start, middle and end of each tensor in a shard, as first received."""

    def __init__(self, server: Store, file: str, shard: Shard) -> None:
        self._server = server
        self._file = file
        self._ranges = sorted(set(_ranges(file, shard)))
        self._first = self._fetch()

    def check_unchanged(self) -> None:
        """Fetch the samples again, and raise `SourceChangedError` if any differs."""
        if self._fetch() != self._first:
            raise SourceChangedError.of(self._server.locate(self._file))

    def _fetch(self) -> list[bytes | None]:
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            spans = pool.map(lambda place: self._server.read_range(*place), self._ranges)
            return [span.data if span else None for span in spans]


def _ranges(file: str, shard: Shard) -> Iterator[Range]:
    """Yield the ranges to sample. Tensors lie end to end, so one range covers an end and the next start."""
    for info in shard.tensors.values():
        for centre in (info.start, info.start + info.nbytes // 2, info.start + info.nbytes):
            yield file, max(0, centre - _SAMPLE_BYTES // 2), _SAMPLE_BYTES
