"""Account for every stored tensor: it fills a parameter of the graph, or is left out for a stated reason."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from transformers.core_model_loading import dot_natural_key

from bitwright.errors import BitwrightError
from bitwright.model.graph import Graph, graph_of
from bitwright.model.inventory import Conversion, Inventory, LeftOut
from bitwright.model.names import Names, Target
from bitwright.model.roles import QUANTIZABLE, TOWERS, Role, is_mtp, role_of
from bitwright.model.settings import count
from bitwright.model.sizes import LAYER_COUNT
from bitwright.model.skeleton import Config
from bitwright.model.stacks import stack_experts
from bitwright.model.weight import Weight
from bitwright.store.header import TensorInfo

_REMEDY = "Check that config.json belongs to these weights."
_COMPUTED = (".inv_freq", ".cos_cached", ".sin_cached", ".position_ids", ".masked_bias", ".attention.bias")


def take_inventory(config: Config, tensors: Mapping[str, TensorInfo], no_mtp: str | None = None) -> Inventory:
    """`no_mtp` is the reason to leave out any multi-token-prediction blocks."""
    if tensors and (layers := count(config, *LAYER_COUNT) or 0) > len(tensors):  # tracing so many would take long
        raise _fewer_layers(layers)
    graph = graph_of(config)
    names, weights, left_out = Names(graph), list[Weight](), dict[str, str]()
    filling: dict[str, dict[str, Target]] = defaultdict(dict)
    routed = {experts.module: layer for layer, experts in graph.experts.items()}
    place = cache(partial(_place, graph))
    for stored, info in tensors.items():
        target = names.target(stored)
        if target and (target.parameter in graph.used or not is_mtp(target.parameter, None)):
            filling[place(target.parameter)][stored] = target
        elif not is_mtp(stored, graph.layers):
            left_out[stored] = LeftOut.COMPUTED if stored.endswith(_COMPUTED) else LeftOut.UNEXPECTED
        elif no_mtp:
            left_out[stored] = no_mtp
        else:
            weights.append(Weight(stored, Role.MTP, None, info.shape, info.dtype, (stored,)))
    ties = _ties(graph, config, has_head=graph.head in filling)
    for alias, first in ties.items():
        if alias in filling and first in filling:
            left_out |= dict.fromkeys(filling.pop(alias), LeftOut.TIED if alias == graph.head else LeftOut.SHARED)
        elif alias in filling:
            filling[first] = {stored: Target(first, first) for stored in filling.pop(alias)}
    conversions: dict[str, Conversion] = {}
    for parameter, stored_ones in filling.items():
        if (layer := routed.get(parameter)) is not None:
            name = _in_block(graph, layer, names.published(f"{parameter}.x")).removesuffix(".x")
            weights += stack_experts(name, layer, graph.experts[layer], stored_ones, tensors)
            continue
        own, conversion = _bind(graph, names, parameter, stored_ones, tensors)
        weights += own
        conversions |= {parameter: conversion} if conversion else {}
    _check_filled(graph, weights, ties)
    weights = _with_sites(graph, _with_published_stacks(graph, weights))
    weights.sort(key=lambda weight: _position(weight, graph))
    by_name = {weight.name: weight for weight in weights}
    return Inventory(graph, config, by_name, left_out, ties, conversions, names.numbered_experts)


def _place(graph: Graph, parameter: str) -> str:
    """A parameter, or for the matrices of routed experts their module."""
    experts = graph.experts.get(layer) if (layer := graph.layer_of(parameter)) is not None else None
    if experts and parameter.startswith(f"{experts.module}."):
        return experts.module if parameter in (experts.up, experts.down) or parameter not in graph.shapes else parameter
    return parameter


def _ties(graph: Graph, config: Config, has_head: bool) -> dict[str, str]:
    """A checkpoint without a head is taken as tied, unless its config denies it."""
    allowed, declared = config.get("tie_word_embeddings") is not False, graph.head in graph.ties
    tied = (declared and allowed) if has_head else (declared or allowed)
    others = {alias: first for alias, first in graph.ties.items() if alias != graph.head}
    return others | ({graph.head: graph.embedding} if tied else {})


def _in_block(graph: Graph, layer: int, name: str) -> str:
    """What follows a block's number in a name, after the graph's own name for that block."""
    return f"{graph.blocks}.{layer}.{re.split(rf'(?:^|[.]){layer}[.]', name, maxsplit=1)[-1]}"


def _bind(
    graph: Graph, names: Names, parameter: str, stored: dict[str, Target], tensors: Mapping[str, TensorInfo]
) -> tuple[list[Weight], Conversion | None]:
    """The weights that fill a parameter. A rule may join several, or split one among several parameters."""
    rule, layer = next(iter(stored.values())).converter, graph.layer_of(parameter)
    if len(stored) > 1 and not all(target.converter for target in stored.values()):
        raise BitwrightError(f"{parameter} is stored under two names. Remove the stale tensor or shard.")
    fills, order = tuple[str, ...]([parameter]), list(stored)
    if rule:
        fills = tuple(parameter.replace(rule.target_patterns[0], other) for other in rule.target_patterns)
        order.sort(key=lambda name: (rule.source_patterns.index(stored[name].pattern), dot_natural_key(name)))
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations] if rule else []
    by_rows = steps in ([], [("Concatenate", 0)], [("Chunk", 0)]) and all(name in graph.shapes for name in fills)
    if by_rows:
        found, expected = _joined([tensors[name].shape for name in order]), _joined([graph.shapes[n] for n in fills])
        if found != expected:
            raise BitwrightError(f"{order[0]} has shape {list(found)}, not {list(expected)}. {_REMEDY}")
    weights = []
    for source in order:
        spelling = stored[source].spelling
        published = names.published(parameter) if spelling == parameter else spelling
        if layer is None:
            name = spelling if rule and len(stored) + len(fills) > 2 else parameter
        else:
            name = _in_block(graph, layer, published)
        role, quantizable = _role(graph, parameter, name)
        quantizable = quantizable and by_rows and all(_role(graph, other, name)[1] for other in fills)
        if not (names.moved or rule) and (role not in TOWERS or parameter.endswith(spelling)):
            published = name  # whatever wrappers this checkpoint adds or omits
        elif graph.sees:
            published = names.rewrapped(published, parameter)
        info = tensors[source]
        weights.append(Weight(name, role, layer, info.shape, info.dtype, (source,), fills, quantizable, published))
    return weights, Conversion(rule, tuple(stored[source].pattern for source in order), tuple(order)) if rule else None


def _joined(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    return shapes[0] if len(shapes) == 1 else (sum(shape[0] for shape in shapes), *shapes[0][1:])


def _role(graph: Graph, parameter: str, name: str) -> tuple[Role, bool]:
    """A parameter's role, and whether it is quantized. For those that are not, the name supplies a finer label."""
    if parameter in graph.linears:
        return graph.linears[parameter].role, True
    if parameter in (*graph.tables, graph.head):
        return Role.HEAD if parameter == graph.head else Role.EMBEDDING, True
    label = role_of(name)
    if parameter in graph.choosers and label not in (Role.SELECTION_BIAS, Role.INDEXER):
        return graph.choosers[parameter], False
    if graph.sees and parameter not in graph.used and graph.layer_of(parameter) is None:
        return Role.AUDIO if label is Role.AUDIO or "audio" in name else Role.VISION, False
    matrix = len(graph.shapes[parameter]) > 1 and not name.endswith("bias")
    return Role.OTHER if label in TOWERS or (label in QUANTIZABLE and matrix) else label, False


def _with_published_stacks(graph: Graph, weights: list[Weight]) -> list[Weight]:
    """Experts lie under the same prefix as the rest of their block."""
    other = next(weight for weight in weights if weight.layer is not None and weight.published)
    blocks = str(other.published).removesuffix(other.name.removeprefix(graph.blocks))
    return [replace(w, published=blocks + w.name.removeprefix(graph.blocks)) if w.stacked else w for w in weights]


def _with_sites(graph: Graph, weights: list[Weight]) -> list[Weight]:
    """Weights share a site, and so a Hessian, if they are gate and up, or are joined into one linear."""
    filling: dict[str, list[Weight]] = defaultdict(list)
    for weight in weights:
        for parameter in weight.fills:
            filling[parameter].append(weight)

    def site(parameter: str) -> str:
        linear, own = graph.linears[parameter], filling[parameter]
        mates = {weight.name for name in linear.pair or (parameter,) for weight in filling[name] if weight.quantizable}
        joined = "gate_up_proj" if linear.pair else parameter.split(".")[-2]
        return f"{own[0].module.rpartition('.')[0]}.{joined}" if len(mates) > 1 else own[0].module

    def placed(weight: Weight) -> Weight:
        linear = graph.linears.get(weight.fills[0]) if weight.quantizable else None
        return replace(weight, shared_site=site(weight.fills[0]), writer=site(linear.writer)) if linear else weight

    return [placed(weight) for weight in weights]


def _check_filled(graph: Graph, weights: list[Weight], ties: dict[str, str]) -> None:
    """A tower may be absent as a whole: mlx-lm's converter drops them, and what is left still runs on text."""
    filled = {name for weight in weights for name in weight.fills} | ties.keys()
    layers = {weight.layer for weight in weights} - {None}
    if graph.embedding not in filled:
        raise BitwrightError(f"The checkpoint has no {graph.embedding}. Name a complete causal language model.")
    if any(name not in filled and graph.layer_of(name) not in (None, *layers) for name in graph.used):
        raise _fewer_layers(graph.layers)
    towers = {tuple(weight.fills[0].split(".")[:2]) for weight in weights if weight.role in TOWERS}
    for name, shape in graph.shapes.items():
        in_tower = tuple(name.split(".")[:2]) in towers and not name.startswith(f"{graph.prefix}.") and len(shape) > 1
        if name not in filled and (name in graph.used or name == graph.head or in_tower):
            raise BitwrightError(f"The checkpoint lacks {name}. {_REMEDY}")


def _fewer_layers(layers: int) -> BitwrightError:
    return BitwrightError(f"config.json declares {layers} layers, but the weights have fewer. Fetch the model again.")


def _position(weight: Weight, graph: Graph) -> tuple[int, str, str]:
    """Embedding, blocks, then the rest; within a block, weights that share a Hessian stay together."""
    outside = -1 if weight.role is Role.EMBEDDING else graph.layers
    return outside if weight.layer is None else weight.layer, weight.site, weight.name
