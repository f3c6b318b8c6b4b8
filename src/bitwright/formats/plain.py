"""A model decoded to float, as Transformers loads it."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from bitwright.formats.format import plain_config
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
    mtp = {weight.name: [weight] for weight in inventory.weights.values() if not weight.fills}
    groups = {name: own for name, own in inventory.filling.items() if name not in inventory.conversions}
    groups |= {w.published or w.name: [w] for name in inventory.conversions for w in inventory.filling[name]}
    for name, group in (groups | mtp).items():
        writer.add({name: _pieces(weights, group)})
        advance(sum(weight.parameters for weight in group))
    writer.finish()
    config = plain_config(inventory)
    for place in (config, config.get("text_config", {}), config.get("vision_config", {})):
        place |= {key: "float32" for key in ("dtype", "torch_dtype") if key in place}
        if any(isinstance(kind, dict) for kind in (place.get("rope_parameters") or {}).values()):
            place.pop("rope_scaling", None)  # MLX's copy for one kind of layer, which would replace them all
    write_json(folder / CONFIG, config)


def _pieces(weights: Weights, group: list[Weight]) -> Iterator[Tensor]:
    first = group[0]
    for part in first.runs(_PIECE_ELEMENTS):
        if not first.stacked:
            values = weights.load(first, part)
            yield values.float() if TORCH_DTYPES[first.dtype].is_floating_point else values
        else:
            experts = weights.inventory.graph.experts[first.layer or 0]
            stack = weights.load_site(group, part)
            stack = stack.unflatten(1, (len(group), -1)).transpose(1, 2).flatten(1, 2) if experts.interleaved else stack
            yield stack.mT if experts.transposed else stack
