"""A model decoded to float, under the names and in the layout that Transformers saves and that servers load."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from bitwright.formats.base import plain_config
from bitwright.model.graph.meta_model import build_meta_model
from bitwright.model.weights.binding import take_inventory, with_nested_tower
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.progress import Advance
from bitwright.store.header import TensorInfo
from bitwright.store.layout import CONFIG
from bitwright.store.tensors import DTYPE_NAMES, TORCH_DTYPES
from bitwright.store.writer import ShardWriter
from bitwright.textfiles import write_json

_PIECE_ELEMENTS = 1 << 24

#: The name of a tensor to write, and the pieces of its first axis.
Named = tuple[str, Iterator[Tensor]]


def write_plain(weights: Weights, folder: Path, advance: Advance) -> None:
    """Write the weights and config.json in float32, the one dtype that holds every format's decoded values."""
    inventory = weights.inventory
    model = build_meta_model(inventory.config)
    published = _published_inventory(inventory, model)
    writer = ShardWriter(folder, {"format": "pt"})
    for parameter, group in inventory.filling.items():
        for name, pieces in _tensors_of(parameter, weights, published, model):
            writer.add({name: pieces})
        advance(sum(weight.parameters for weight in group))
    for weight in inventory.weights.values():
        if not weight.fills:  # multi-token-prediction blocks, which Transformers does not load
            writer.add({weight.name: _pieces(weights, weight)})
            advance(weight.parameters)
    writer.finish()
    config = plain_config(inventory)
    config["dtype"] = "float32"
    for section in (config, config.get("text_config") or {}, config.get("vision_config") or {}):
        section |= {key: "float32" for key in ("dtype", "torch_dtype") if key in section}
        if any(isinstance(kind, dict) for kind in (section.get("rope_parameters") or {}).values()):
            section.pop("rope_scaling", None)  # MLX's copy for one kind of layer, which would replace them all
    write_json(folder / CONFIG, config)


def _published_inventory(inventory: Inventory, model: Any) -> Inventory:
    """Return the inventory of the checkpoint that Transformers would save for the same model."""
    parameters = {name: value.to("meta") for name, value in model.state_dict().items() if name not in inventory.ties}
    saved = revert_weight_conversion(model, parameters)
    tensors = {name: TensorInfo(DTYPE_NAMES[value.dtype], tuple(value.shape)) for name, value in saved.items()}
    return take_inventory(inventory.config, tensors)


def _tensors_of(parameter: str, weights: Weights, published: Inventory, model: Any) -> Iterator[Named]:
    """Yield the published tensors that fill one parameter of the model."""
    inventory = weights.inventory
    group = inventory.filling[parameter]
    wanted = published.filling.get(parameter)
    if group[0].stacked:
        yield from _experts(weights, group, published)
    elif parameter in inventory.conversions:  # the source has them as they are published
        for weight in group:
            yield weight.published or weight.name, _pieces(weights, weight)
    elif parameter in published.conversions:  # the source has them as the model holds them
        fills = published.filling[parameter][0].fills
        values = {name: torch.cat(list(_pieces(weights, inventory.filling[name][0]))) for name in fills}
        for name, value in revert_weight_conversion(model, values).items():
            yield name, iter([value])
    elif wanted:  # otherwise it was part of a tensor that fills an earlier parameter too
        (weight,) = group
        yield with_nested_tower(inventory.graph, wanted[0].sources[0]), _pieces(weights, weight)


def _experts(weights: Weights, stacks: list[Weight], published: Inventory) -> Iterator[Named]:
    """Yield a layer's down projections, or its gate and up: a tensor for each expert, or all experts in one."""
    by_tensors: dict[tuple[str, ...], list[Weight]] = {}
    for stack in stacks:
        by_tensors.setdefault(published.weights[stack.name].sources, []).append(stack)
    for names, together in by_tensors.items():
        layout = published.weights[together[0].name]
        if len(names) > 1 or ".experts.0." in names[0]:
            for expert, name in enumerate(names):
                yield name, iter(_arranged(weights, together, layout, slice(expert, expert + 1)))
        else:
            yield names[0], (_arranged(weights, together, layout, experts) for experts in layout.runs(_PIECE_ELEMENTS))


def _arranged(weights: Weights, stacks: list[Weight], layout: Weight, experts: slice) -> Tensor:
    """Return some experts [experts, rows, columns], with the stacks' rows joined and the axes as in `layout`."""
    parts = [weights.load(stack, experts).float() for stack in stacks]
    joined = torch.stack(parts, dim=2).flatten(1, 2) if layout.row_step > 1 else torch.cat(parts, dim=1)
    return joined.mT if layout.transposed else joined


def _pieces(weights: Weights, weight: Weight) -> Iterator[Tensor]:
    """Yield a weight in pieces of its first axis, in float32 unless it holds integers."""
    for part in weight.runs(_PIECE_ELEMENTS):
        values = weights.load(weight, part)
        yield values.float() if TORCH_DTYPES[weight.dtype].is_floating_point else values
