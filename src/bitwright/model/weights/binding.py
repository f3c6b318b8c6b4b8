"""Account for every stored tensor: it fills a parameter of the graph, or is left out for a stated reason."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from bitwright.errors import BitwrightError
from bitwright.model.graph.meta_model import LAYER_COUNT, Config
from bitwright.model.graph.roles import QUANTIZABLE, TOWERS, Role, is_mtp, role_of
from bitwright.model.graph.settings import count
from bitwright.model.graph.trace import Graph, RoutedExperts, graph_of
from bitwright.model.weights.inventory import Conversion, Inventory, LeftOut
from bitwright.model.weights.weight import NUMBERED, Weight
from bitwright.store.header import TensorInfo

_WRAPPERS = re.compile(r"(?:(?:model|language_model|text_model|backbone|transformer)\.)*")
_TOWER = re.compile(r"(?:(?:visual|vision_tower|vision_model)\.)+")
_STACKED = re.compile(r"\.(?:switch_mlp|experts\.switch_glu)\.")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def bare_name(name: str) -> str:
    """Return a name without what tools spell differently: the modules that wrap a model, and MLX's experts."""
    name = _STACKED.sub(".experts.", _WRAPPERS.sub("", name, count=1))
    return _TOWER.sub("vision.", name, count=1) if _TOWER.match(name) else name


class Target(NamedTuple):
    """The parameter of the graph that a stored tensor fills."""

    parameter: str
    #: The stored name in the spelling that Transformers' rules know.
    spelling: str
    #: The rule that rearranges it, if one does, and the pattern of that rule that it matches.
    converter: Any = None
    pattern: str | None = None


class Names:
    """Maps stored names to the graph's parameters and back, by Transformers' rules for loading and saving."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._renamings = [rule for rule in graph.conversions if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in graph.conversions if isinstance(rule, WeightConverter)]
        # Transformers accepts these other spellings, but does not save under them.
        legacy = [rule.source_patterns for rule in get_checkpoint_conversion_mapping("legacy")]
        self._reversed = [
            rule.reverse_transform()
            for rule in reversed(self._renamings)
            if not isinstance(rule, PrefixChange) and rule.source_patterns not in legacy
        ]
        self._experts = tuple(f"{experts.module}." for experts in graph.experts.values())
        self._found: dict[str, Target | None] = {}
        self._bare = {bare_name(spelling): name for name in graph.shapes for spelling in (self.published(name), name)}
        in_block = f"{graph.blocks}.0.x"
        prefixes = (name.removesuffix(bare_name(name)) for name in (in_block, self.published(in_block)))
        #: The prefixes that a bare name is tried under.
        self._starts = [*dict.fromkeys(prefixes), ""]
        #: Whether its makers publish the language model under other prefixes than those of the graph.
        self.moved = any(self.published(name) != name for name in (graph.embedding, graph.head, in_block))

    @property
    def numbered_experts(self) -> bool:
        """Whether this model's checkpoints call an expert's projections w1, w3 and w2."""
        return any(".w1." in pattern for rule in self._converters for pattern in rule.source_patterns)

    def published(self, parameter: str) -> str:
        """Return the name under which Transformers would save a parameter that no rule rearranges."""
        return str(rename_source_key(parameter, self._reversed, [])[0])

    def rewrapped(self, spelling: str, parameter: str) -> str:
        """Return a stored name with the prefixes under which the model's makers publish its parameter.

        Transformers loads a model with or without `model.` and the like, but other runtimes know only these prefixes.
        """
        published = self.published(parameter)
        published_rest = _WRAPPERS.sub("", published, count=1)
        rest = _WRAPPERS.sub("", spelling, count=1)
        is_same_module = rest.partition(".")[0] == published_rest.partition(".")[0]
        return published.removesuffix(published_rest) + rest if is_same_module else spelling

    def target(self, stored: str) -> Target | None:
        """Return what a stored tensor fills, if anything. A layer's experts share one target, which is found once."""
        first_expert = _EXPERT.sub("0", stored, count=1)
        if first_expert not in self._found:
            self._found[first_expert] = self._find(first_expert)
        found = self._found[first_expert]
        if first_expert == stored or (found and found.parameter.startswith(self._experts)):
            return found
        return self._find(stored)

    def _find(self, stored: str) -> Target | None:
        shapes = self._graph.shapes
        bare = bare_name(stored)
        for name in (stored, *(start + bare for start in self._starts)):
            key, pattern = rename_source_key(name, self._renamings, self._converters, self._graph.base_prefix, shapes)
            if key in shapes:
                rule = next((rule for rule in self._converters[::-1] if pattern in rule.source_patterns), None)
                return Target(key, name, rule, pattern)
            if name in shapes or key.startswith(self._experts):
                return Target(name if name in shapes else key, name)
        return Target(self._bare[bare], self._bare[bare]) if bare in self._bare else None


def with_nested_tower(graph: Graph, name: str) -> str:
    """Add to a published name the `vision_model.` that CLIP's and SigLIP's towers have in their makers' checkpoints.

    Transformers 5 loads both spellings and saves the shorter one, but vLLM loads only the longer.
    """
    for rule in graph.conversions:
        if isinstance(rule, PrefixChange) and rule.prefix_to_remove == "vision_model" and rule.scope_prefix:
            tower = re.escape(_WRAPPERS.sub("", rule.scope_prefix, count=1))
            name = re.sub(rf"^({_WRAPPERS.pattern}{tower}\.)(?!vision_model\.)", r"\1vision_model.", name)
    return name


_KINDS = {numbered: named for named, numbered in NUMBERED.items()}
_KINDS |= {kind: kind for kind in (*NUMBERED, "gate_up_proj")}
_STORED = re.compile(r"(?:\.experts\.(?P<expert>\d{1,6}))?\.(?P<projection>\w+?)(?:\.weight)?$")


def stack_experts(
    name: str, layer: int, experts: RoutedExperts, stored: Mapping[str, Target], tensors: Mapping[str, TensorInfo]
) -> list[Weight]:
    """Return the stacks `name`.gate_proj, up_proj and down_proj of one layer.

    The checkpoint may store a tensor for each expert or one for all, either way round, and may fuse gate and up.
    """
    found = _by_projection(stored)
    count = experts.count
    hidden = experts.hidden
    width = experts.width
    kinds = list(NUMBERED) if experts.gated else ["up_proj", "down_proj"]
    fused = "gate_up_proj" in found
    expected = {"gate_up_proj": (2 * width, hidden)} if fused else dict.fromkeys(kinds, (width, hidden))
    expected["down_proj"] = hidden, width
    sources = {kind: _in_order(name, kind, found.get(kind, {}), count) for kind in expected}
    if sum(map(len, sources.values())) != len(stored):
        raise BitwrightError(f"{name} stores some experts twice. Remove the stale tensors or shard.")
    shapes = {kind: _stack_shape(names, tensors, count) for kind, names in sources.items()}
    # The shapes settle the order of the axes, unless all are square. Then only a bare parameter is as it is in memory.
    as_in_memory = experts.transposed and not sources["down_proj"][0].endswith(".weight")
    transposed = shapes != expected or (as_in_memory and width == hidden and not fused)
    if transposed and shapes != {kind: shape[::-1] for kind, shape in expected.items()}:
        raise BitwrightError(
            f"The experts of {name} do not fit a hidden size of {hidden} and a width of {width}. Restore config.json."
        )

    def stack(kind: str) -> Weight:
        names = sources.get(kind) or sources["gate_up_proj"]
        is_down = kind == "down_proj"
        rule = stored[names[0]].converter
        reordered = bool(rule) and any(type(step).__name__ == "Interleave" for step in rule.operations)
        rows_alternate = fused and not is_down and experts.interleaved != reordered
        first_row = 0
        if fused and kind == "up_proj":
            first_row = 1 if rows_alternate else width
        return Weight(
            f"{name}.{kind}.weight",
            Role.EXPERT,
            layer,
            (count, hidden, width) if is_down else (count, width, hidden),
            tensors[names[0]].dtype,
            names,
            fills=(experts.down if is_down else experts.up,),
            quantizable=True,
            shared_input_group=f"{name}.gate_up_proj" if experts.gated and not is_down else None,
            writer=f"{name}.down_proj",
            transposed=transposed,
            first_row=first_row,
            row_step=2 if rows_alternate else 1,
        )

    return [stack(kind) for kind in kinds]


def _by_projection(stored: Mapping[str, Target]) -> dict[str, dict[int | None, str]]:
    """Sort a layer's stored experts by projection, and then by expert. A tensor that holds them all is under None."""
    found: dict[str, dict[int | None, str]] = {}
    for source, target in stored.items():
        match = _STORED.search(source)
        kind = match and (_KINDS.get(match["projection"]) or _KINDS.get(target.parameter.rpartition(".")[2]))
        if not match or not kind:
            raise BitwrightError(f"{source} is not in a known expert layout. Save the model with Transformers.")
        expert = int(match["expert"]) if match["expert"] else None
        found.setdefault(kind, {})[expert] = source
    return found


def _in_order(parent: str, kind: str, names: dict[int | None, str], count: int) -> tuple[str, ...]:
    """Return one projection's stored tensors in the order of the experts, none of which may be missing."""
    if set(names) == {None}:
        return (names[None],)
    if len(names) != count or set(names) != set(range(count)):
        raise BitwrightError(
            f"{parent} has {kind} for {len(names)} experts, but config.json declares {count}. Fetch the model again."
        )
    return tuple(names[expert] for expert in range(count))


def _stack_shape(names: tuple[str, ...], stored: Mapping[str, TensorInfo], count: int) -> tuple[int, ...]:
    """Return the stored shape of one expert's matrix, which must be the same for all."""
    first = stored[names[0]].shape
    shape = (len(names), *first) if len(first) == 2 else first
    if len(shape) != 3 or shape[0] != count or any(stored[name].shape != first for name in names):
        raise BitwrightError(f"{names[0]} and its siblings are not {count} equal matrices. Restore config.json.")
    return shape[1:]


_REMEDY = "Check that config.json belongs to these weights."
_COMPUTED = (".inv_freq", ".cos_cached", ".sin_cached", ".position_ids", ".masked_bias", ".attention.bias")


def take_inventory(config: Config, tensors: Mapping[str, TensorInfo], no_mtp: str | None = None) -> Inventory:
    """Give each stored tensor its place in the config's graph, and refuse a checkpoint that does not fit it.

    `no_mtp` is the reason to leave out any multi-token-prediction blocks.
    """
    layers = count(config, *LAYER_COUNT) or 0
    if tensors and layers > len(tensors):  # Tracing so many layers would take long.
        raise _fewer_layers(layers)
    graph = graph_of(config)
    names = Names(graph)
    filling, weights, left_out = _sort_tensors(graph, names, tensors, no_mtp)

    ties = _ties(graph, config, has_head=graph.head in filling)
    for alias, first in ties.items():
        if alias in filling and first in filling:
            left_out |= dict.fromkeys(filling.pop(alias), LeftOut.TIED if alias == graph.head else LeftOut.SHARED)
        elif alias in filling:
            filling[first] = {stored: Target(first, first) for stored in filling.pop(alias)}

    routed = {experts.module: layer for layer, experts in graph.experts.items()}
    conversions: dict[str, Conversion] = {}
    for parameter, targets in filling.items():
        if parameter in routed:
            layer = routed[parameter]
            name = _in_block(graph, layer, names.published(f"{parameter}.x")).removesuffix(".x")
            weights += stack_experts(name, layer, graph.experts[layer], targets, tensors)
            continue
        bound, conversion = _bind(graph, names, parameter, targets, tensors)
        weights += bound
        if conversion:
            conversions[parameter] = conversion
    _check_filled(graph, weights, ties)

    weights = _with_input_groups(graph, _with_published_stacks(graph, weights))
    weights.sort(key=lambda weight: _position(weight, graph))
    by_name = {weight.name: weight for weight in weights}
    return Inventory(graph, config, by_name, left_out, ties, conversions, names.numbered_experts)


def _sort_tensors(
    graph: Graph, names: Names, tensors: Mapping[str, TensorInfo], no_mtp: str | None
) -> tuple[dict[str, dict[str, Target]], list[Weight], dict[str, str]]:
    """Return the tensors that fill each parameter, the weights of MTP blocks, and why the rest are left out."""
    filling: dict[str, dict[str, Target]] = defaultdict(dict)
    mtp_weights = []
    left_out: dict[str, str] = {}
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
            mtp_weights.append(Weight(stored, Role.MTP, None, info.shape, info.dtype, (stored,)))
    return filling, mtp_weights, left_out


def _place(graph: Graph, parameter: str) -> str:
    """Return the parameter itself or, for a matrix of routed experts, their module."""
    layer = graph.layer_of(parameter)
    experts = None if layer is None else graph.experts.get(layer)
    if experts and parameter.startswith(f"{experts.module}."):
        return experts.module if parameter in (experts.up, experts.down) or parameter not in graph.shapes else parameter
    return parameter


def _ties(graph: Graph, config: Config, has_head: bool) -> dict[str, str]:
    """Return the tied parameters. A checkpoint without a head is taken as tied, unless its config denies it."""
    allowed = config.get("tie_word_embeddings") is not False
    if not graph.head:
        return dict(graph.ties)
    declared = graph.head in graph.ties
    head_is_tied = (declared and allowed) if has_head else (declared or allowed)
    ties = {alias: first for alias, first in graph.ties.items() if alias != graph.head}
    if head_is_tied:
        ties[graph.head] = graph.embedding
    return ties


def _in_block(graph: Graph, layer: int, name: str) -> str:
    """Return a name with all up to its block's number replaced by the graph's name for that block."""
    return f"{graph.blocks}.{layer}.{re.split(rf'(?:^|[.]){layer}[.]', name, maxsplit=1)[-1]}"


def _bind(
    graph: Graph, names: Names, parameter: str, stored: dict[str, Target], tensors: Mapping[str, TensorInfo]
) -> tuple[list[Weight], Conversion | None]:
    """Return the weights that fill a parameter. A rule may join several, or split one among several parameters."""
    rule = next(iter(stored.values())).converter
    layer = graph.layer_of(parameter)
    if len(stored) > 1 and not all(target.converter for target in stored.values()):
        raise BitwrightError(f"{parameter} is stored under two names. Remove the stale tensor or shard.")
    fills: tuple[str, ...] = (parameter,)
    order = list(stored)
    steps = []
    conversion = None
    if rule:
        fills = tuple(parameter.replace(rule.target_patterns[0], other) for other in rule.target_patterns)
        order.sort(key=lambda name: (rule.source_patterns.index(stored[name].pattern), dot_natural_key(name)))
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
        conversion = Conversion(rule, tuple(stored[source].pattern for source in order), tuple(order))
    # A matrix can be quantized as it is stored only if loading it keeps its rows whole.
    keeps_rows = steps in ([], [("Concatenate", 0)], [("Chunk", 0)]) and all(name in graph.shapes for name in fills)
    if keeps_rows:
        found = _joined([tensors[name].shape for name in order])
        expected = _joined([graph.shapes[name] for name in fills])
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
        quantizable = quantizable and keeps_rows and all(_role(graph, other, name)[1] for other in fills)
        if not (names.moved or rule) and (role not in TOWERS or parameter.endswith(spelling)):
            published = name  # This holds whatever wrappers the checkpoint adds or omits.
        elif graph.is_multimodal:
            published = names.rewrapped(published, parameter)
        info = tensors[source]
        weights.append(Weight(name, role, layer, info.shape, info.dtype, (source,), fills, quantizable, published))
    return weights, conversion


def _joined(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the shape of tensors that are put one above the other."""
    return shapes[0] if len(shapes) == 1 else (sum(shape[0] for shape in shapes), *shapes[0][1:])


def _role(graph: Graph, parameter: str, name: str) -> tuple[Role, bool]:
    """Return a parameter's role, and whether it is quantized. If it is not, its name supplies a finer label."""
    if parameter in graph.linears:
        return graph.linears[parameter].role, True
    if parameter in (*graph.tables, graph.head):
        return Role.HEAD if parameter == graph.head else Role.EMBEDDING, True
    label = role_of(name)
    if parameter in graph.choosers and label not in (Role.SELECTION_BIAS, Role.INDEXER):
        return graph.choosers[parameter], False
    if graph.is_multimodal and parameter not in graph.used and graph.layer_of(parameter) is None:
        return Role.AUDIO if label is Role.AUDIO or "audio" in name else Role.VISION, False
    matrix = len(graph.shapes[parameter]) > 1 and not name.endswith("bias")
    return Role.OTHER if label in TOWERS or (label in QUANTIZABLE and matrix) else label, False


def _with_published_stacks(graph: Graph, weights: list[Weight]) -> list[Weight]:
    """Give each stack of experts a published name, under the same prefix as the rest of its block."""
    other = next(weight for weight in weights if weight.layer is not None and weight.published)
    blocks = str(other.published).removesuffix(other.name.removeprefix(graph.blocks))
    return [
        replace(weight, published=blocks + weight.name.removeprefix(graph.blocks)) if weight.stacked else weight
        for weight in weights
    ]


def _with_input_groups(graph: Graph, weights: list[Weight]) -> list[Weight]:
    """Give each linear its input group. Weights share one if they are gate and up, or are joined into one linear."""
    filling: dict[str, list[Weight]] = defaultdict(list)
    for weight in weights:
        for parameter in weight.fills:
            filling[parameter].append(weight)

    def input_group(parameter: str) -> str:
        pair = graph.linears[parameter].pair
        module = filling[parameter][0].module
        members = {weight.name for name in pair or (parameter,) for weight in filling[name] if weight.quantizable}
        if len(members) <= 1:
            return module
        joined = "gate_up_proj" if pair else parameter.split(".")[-2]
        return f"{module.rpartition('.')[0]}.{joined}"

    def grouped(weight: Weight) -> Weight:
        linear = graph.linears.get(weight.fills[0]) if weight.quantizable else None
        if not linear:
            return weight
        return replace(weight, shared_input_group=input_group(weight.fills[0]), writer=input_group(linear.writer))

    return [grouped(weight) for weight in weights]


def _check_filled(graph: Graph, weights: list[Weight], ties: dict[str, str]) -> None:
    """Refuse a checkpoint that lacks a parameter.

    A tower may be absent as a whole: mlx-lm's converter drops towers, and what is left still runs on text.
    """
    filled = {name for weight in weights for name in weight.fills} | ties.keys()
    layers = {weight.layer for weight in weights} - {None}
    if graph.embedding not in filled:
        raise BitwrightError(f"The checkpoint has no {graph.embedding}. Name a complete model.")
    if any(name not in filled and graph.layer_of(name) not in (None, *layers) for name in graph.used):
        raise _fewer_layers(graph.layers)
    towers = {tuple(weight.fills[0].split(".")[:2]) for weight in weights if weight.role in TOWERS}
    for name, shape in graph.shapes.items():
        in_tower = tuple(name.split(".")[:2]) in towers and not name.startswith(f"{graph.prefix}.") and len(shape) > 1
        if name not in filled and (name in graph.used or name in (graph.head, graph.answer_head) or in_tower):
            raise BitwrightError(f"The checkpoint lacks {name}. {_REMEDY}")


def _fewer_layers(layers: int) -> BitwrightError:
    return BitwrightError(f"config.json declares {layers} layers, but the weights have fewer. Fetch the model again.")


def _position(weight: Weight, graph: Graph) -> tuple[int, str, str]:
    """Order the embedding, the blocks, and then the rest. In a block, an input group stays together."""
    outside = -1 if weight.role is Role.EMBEDDING else graph.layers
    return outside if weight.layer is None else weight.layer, weight.input_group, weight.name
