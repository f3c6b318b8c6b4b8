"""A Cactus bundle as the float tensors that it stands for."""

import hashlib
import re
from functools import partial
from pathlib import Path

from torch import Tensor

from bitwright.codecs.scheme import FLOAT
from bitwright.errors import BitwrightError
from bitwright.formats.cactus.layout import DATA_START
from bitwright.formats.cactus.manifest import CONVERSION_MANIFEST, Row, Rows
from bitwright.formats.cactus.tensor_file import decode_file, read_layout
from bitwright.formats.read.lazy import LazyTensor, LazyTensors
from bitwright.store.files import Store, is_inside
from bitwright.store.header import TensorInfo
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.textfiles import parse_json, parse_json_object, read_bytes, validate

_EXPERT = re.compile(r"_moe_expert_(\d+)_(w[123])\.")


def cactus_checkpoint(store: Store) -> Checkpoint:
    """Open a bundle as a checkpoint without shards, whose tensors are its files, and check each file's header."""
    store = store.on_disk(store.listing() or ())
    files = {}
    for row in _rows(store):
        file = row.output_file or ""
        start = store.read_range(file, 0, DATA_START) if is_inside(file) else None
        if start is None:
            raise BitwrightError(f"{store.name} lacks {file!r}, which its manifest lists. Fetch the bundle again.")
        read_layout(start.data, start.file_size, file)
        files[file] = TensorInfo("U8", (start.file_size,), file)
    config = read_bytes(Path(store.locate(CONFIG)))
    receipts = {CONFIG: (len(config), hashlib.sha256(config).hexdigest())}
    return Checkpoint(store, parse_json_object(config, store.locate(CONFIG)), None, {}, [], files, receipts)


def cactus_entries(checkpoint: Checkpoint) -> LazyTensors:
    """Return a bundle's tensors under the source's names. Each is decoded when it is loaded."""
    entries = {}
    for row in _rows(checkpoint.store):
        file = row.output_file or ""
        load = partial(_load, Path(checkpoint.store.locate(file)), row)
        entries[_name(row)] = LazyTensor(
            TensorInfo("F16", tuple(row.shape)), (file,), load, FLOAT if row.bits is None else None
        )
    return entries


def _rows(store: Store) -> list[Row]:
    """Return the manifest's rows that have a file."""
    stored = parse_json(store.read(CONVERSION_MANIFEST) or b"", CONVERSION_MANIFEST)
    return [row for row in validate(Rows, stored, CONVERSION_MANIFEST).root if row.output_file]


def _name(row: Row) -> str:
    """Return a row's tensor name. The rows of a fused stack share one, and only their files tell the experts apart."""
    name = row.hf_name or row.source_name
    expert = _EXPERT.search(row.output_file or "")
    return f"{name.partition('.experts.')[0]}.experts.{expert[1]}.{expert[2]}.weight" if expert else name


def _load(path: Path, row: Row, part: slice) -> Tensor:
    values = decode_file(read_bytes(path), path.name, part if row.shape else slice(None))
    values = values.view(-1, *row.shape[1:]) if row.shape else values.view(())
    return values if row.scale_factor == 1 else values.float() / row.scale_factor
