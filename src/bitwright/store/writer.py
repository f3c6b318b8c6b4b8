"""Write safetensors shards a tensor at a time. The safetensors library needs a whole shard in memory."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

from bitwright.store.header import DTYPE_BITS, TensorInfo, encode_header
from bitwright.store.layout import INDEX, SINGLE
from bitwright.store.tensors import DTYPE_NAMES, raw_bytes
from bitwright.textfiles import write_json

#: A shard ends with the module that takes it past this size.
SHARD_BYTES = 4_000_000_000


class ShardWriter:
    """The writer spools tensors to disk as they come, and puts a header before them when a shard is full."""

    def __init__(self, folder: Path, metadata: dict[str, str], shard_bytes: int = SHARD_BYTES) -> None:
        self._folder = folder
        self._metadata = metadata
        self._shard_bytes = shard_bytes
        self._shards: list[dict[str, TensorInfo]] = []
        self._pending: dict[str, TensorInfo] = {}
        self._pending_bytes = 0

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        """Write one weight's tensors, each given as pieces of its first axis. A module's tensors share a shard."""
        previous_module = None
        for name, pieces in tensors.items():
            module = name.rpartition(".")[0]
            if module != previous_module and self._pending_bytes >= self._shard_bytes:
                self._close_shard()
            previous_module = module
            for piece in pieces:
                self._append(name, piece)

    def _append(self, name: str, piece: Tensor) -> None:
        before = self._pending.get(name)
        shape = (before.shape[0] + len(piece), *piece.shape[1:]) if before else tuple(piece.shape)
        self._pending[name] = TensorInfo(DTYPE_NAMES[piece.dtype], shape)
        self._pending_bytes += piece.nbytes
        with self._spool(8 * piece.element_size()).open("ab") as spool:
            spool.write(raw_bytes(piece.cpu().contiguous()))

    def finish(self) -> None:
        """Close the last shard, give the shards their final names, and write the index."""
        self._close_shard()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, tensors in enumerate(self._shards, 1):
            file = SINGLE if count == 1 else f"model-{number:05d}-of-{count:05d}.safetensors"
            (self._folder / f"shard-{number}").rename(self._folder / file)
            weight_map |= dict.fromkeys(tensors, file)
        total = sum(info.nbytes for tensors in self._shards for info in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
        write_json(self._folder / INDEX, index)

    def _spool(self, bits: int) -> Path:
        """Return the file in which the open shard's tensors with elements of this many bits wait."""
        return self._folder / f"spool-{bits}"

    def _close_shard(self) -> None:
        # The format allows no padding, so only putting the widest types first keeps every tensor aligned.
        tensors = dict(sorted(self._pending.items(), key=lambda pair: -DTYPE_BITS[pair[1].dtype]))
        self._shards.append(tensors)
        with (self._folder / f"shard-{len(self._shards)}").open("wb") as shard:
            shard.write(encode_header(tensors, self._metadata))
            for bits in dict.fromkeys(DTYPE_BITS[info.dtype] for info in tensors.values()):
                with self._spool(bits).open("rb") as data:
                    shutil.copyfileobj(data, shard, 1 << 22)
                self._spool(bits).unlink()
        self._pending = {}
        self._pending_bytes = 0
