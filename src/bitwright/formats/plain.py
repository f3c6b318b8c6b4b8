"""A model decoded to float, as Transformers loads it."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from bitwright.formats.format import plain_config
from bitwright.model.inventory import parameter_groups
from bitwright.model.weight import Weight
from bitwright.model.weights import Weights
from bitwright.progress import Advance
from bitwright.store.layout import CONFIG
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.store.writer import ShardWriter
from bitwright.textfiles import write_json

_PIECE_ELEMENTS = 1 << 24


def write_plain(weights: Weights, folder: Path, advance: Advance) -> None:
    """In float32, the one dtype that holds every format's decoded values."""
    inventory, writer = weights.inventory, ShardWriter(folder, {"format": "pt"})
    for name, group in parameter_groups(inventory).items():
        writer.add({inventory.family.memory_name(name): _pieces(weights, group)})
        advance(sum(weight.parameters for weight in group))
    writer.finish()
    config = plain_config(inventory)
    for place in (config, config.get("text_config", {}), config.get("vision_config", {})):
        place |= {key: "float32" for key in ("dtype", "torch_dtype") if key in place}
    write_json(folder / CONFIG, config)


def _pieces(weights: Weights, group: list[Weight]) -> Iterator[Tensor]:
    first = group[0]
    for part in first.runs(_PIECE_ELEMENTS):
        if not first.stacked:
            values = weights.load(first, part)
            yield values.float() if TORCH_DTYPES[first.dtype].is_floating_point else values
        elif weights.inventory.family.interleaved:
            yield torch.stack([weights.load(weight, part).float().mT for weight in group], -1).flatten(-2)
        else:
            yield weights.load_site(group, part)
