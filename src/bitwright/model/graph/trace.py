"""A model's structure, as one forward pass without weights shows it. All names are those of Transformers' modules."""

import json
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping

from bitwright.errors import BitwrightError
from bitwright.model.graph.meta_model import (
    MODEL_ERRORS,
    SEEING,
    Config,
    architecture_of,
    build_meta_model,
    find_blocks,
    first_line,
    unsupported,
)
from bitwright.model.graph.provenance import CHOICE, MIXING, TOKENS, Origin, Provenance, leaves, mark, origin
from bitwright.model.graph.roles import QUANTIZABLE, Role, role_of
from bitwright.model.run.tape import Returns, placed


@dataclass(frozen=True)
class RoutedExperts:
    """One block's."""

    module: str
    count: int
    hidden: int
    width: int
    #: Whether `up` holds a gate too, and whether the rows of the two alternate.
    gated: bool
    interleaved: bool
    transposed: bool
    biased: bool
    #: Whether each one's output is normalized, and whether the router's weights scale the input, not the output.
    normed: bool = False
    scales_input: bool = False
    top_k: int = 0
    #: The multiple of their output that the block adds to its own. None if it does more with it.
    gain: float | None = None
    #: The router's matrix, where it reads what the experts read.
    router: str | None = None

    @property
    def up(self) -> str:
        return f"{self.module}.{'gate_up_proj' if self.gated else 'up_proj'}"

    @property
    def down(self) -> str:
        return f"{self.module}.down_proj"

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.up, self.down, *((f"{self.up}_bias", f"{self.down}_bias") if self.biased else ())


def find_experts(model: Any, blocks: str) -> dict[int, RoutedExperts]:
    """By layer. From here on, each is called with its tokens, their choices and their weights."""
    found = {}
    for layer, block in enumerate(model.get_submodule(blocks)):
        for name, module in block.named_modules(prefix=f"{blocks}.{layer}"):
            if type(module).__name__ == "Llama4TextMoe":  # the one current family outside the interface
                module.forward, own = partial(_llama4, module), module.experts
                own._apply_gate = partial(_gate, own.act_fn)
                count, width, hidden = own.down_proj.shape
                kind = {"gated": True, "interleaved": False, "transposed": True, "biased": False, "scales_input": True}
                found[layer] = RoutedExperts(f"{name}.experts", count, hidden, width, **kind)  # type: ignore[arg-type]
            elif hasattr(module, "is_concatenated") and layer not in found:
                count, hidden, width = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
                kinds = module.has_gate, not module.is_concatenated, module.is_transposed, module.has_bias
                normed = getattr(module, "has_post_expert_norm", False)
                found[layer] = RoutedExperts(name, count, hidden, width, *kinds, normed)
    return found


def _llama4(moe: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, logits = moe.router(x)
    chosen = logits.topk(moe.top_k).indices
    return moe.shared_expert(x) + moe.experts(x, chosen, scores.gather(1, chosen)), logits


def _gate(activation: Any, inner: Tensor) -> Tensor:
    gate, up = inner.chunk(2, -1)
    gated: Tensor = activation(gate) * up
    return gated


PROBE_TOKENS = 5


@dataclass(frozen=True)
class Linear:
    role: Role
    #: The linear that ends its sublayer, by writing to the residual stream. It may be this one.
    writer: str
    #: The gate and up of one MLP, which read the same input.
    pair: tuple[str, ...] = ()
    #: The multiple of a writer's output that the block adds to its own. None if it does more, such as normalize it.
    gain: float | None = None
    #: Whether nothing else in the block reads that output.
    is_last_op: bool = False


@dataclass
class Graph:
    model_type: str
    is_multimodal: bool
    #: The list of blocks, and the parameters of the two tables.
    blocks: str
    embedding: str
    head: str
    layers: int
    #: All that a checkpoint stores, and what text needs of it.
    shapes: dict[str, tuple[int, ...]]
    used: set[str]
    #: Other names of a tensor, each with its first.
    ties: dict[str, str]
    #: Transformers' rules from stored names to these.
    conversions: list[Any]
    base_prefix: str
    #: The tables in which tokens are looked up, the embedding among them.
    tables: list[str] = field(default_factory=list)
    #: By the name of their weight, in the order of use.
    linears: dict[str, Linear] = field(default_factory=dict)
    #: The parameters that choose experts, or positions to attend to.
    choosers: dict[str, Role] = field(default_factory=dict)
    experts: dict[int, RoutedExperts] = field(default_factory=dict)
    #: What each block hands on. A block that text never reaches has none.
    returns: dict[int, Returns] = field(default_factory=dict)
    #: The most values of one token that pass between blocks.
    state_width: int = 0

    @property
    def prefix(self) -> str:
        """The module that holds the language model's blocks."""
        return self.blocks.rpartition(".")[0]

    def layer_of(self, name: str) -> int | None:
        index = name.removeprefix(f"{self.blocks}.").partition(".")[0]
        return int(index) if index.isdecimal() else None


def graph_of(config: Config) -> Graph:
    return _trace(json.dumps(architecture_of(config), sort_keys=True))


@torch.no_grad()
def run_without_weights(
    model: Any, tokens: int = PROBE_TOKENS, watching: TorchFunctionMode | None = None, **options: Any
) -> tuple[Any, Provenance]:
    """A skeleton's output for a few tokens."""
    ids, provenance = torch.arange(tokens)[None] % PROBE_TOKENS + 3, Provenance(dict(model.named_parameters()))
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel():
            parameter.as_strided((), ()).fill_(1)
    try:
        with provenance, watching or nullcontext():
            return model(input_ids=mark(ids, {TOKENS: None}), **options), provenance
    except MODEL_ERRORS as error:
        raise unsupported(model.config.model_type, f"Transformers fails on text alone: {first_line(error)}") from error


def traceable_model(config: Config) -> Any:
    """A skeleton that `run_without_weights` can take."""
    model = build_meta_model(config)
    for layer, experts in find_experts(model, graph_of(config).blocks).items():
        model.get_submodule(experts.module).forward = partial(_note_experts, {}, layer, experts.module)
    return model


def _note_experts(notes: dict[int, list[Origin]], layer: int, name: str, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Stands in for a block's experts in `run_without_weights`."""
    x, chosen, gates = *args, *kwargs.values()
    notes.setdefault(layer, []).extend([origin(x), origin(chosen, gates), {"top_k": chosen.shape[-1]}])
    return mark(torch.zeros(x.shape), {TOKENS: None, name: 1.0})


@lru_cache(maxsize=16)
def _trace(settings: str) -> Graph:
    config = json.loads(settings)
    model = build_meta_model(config)
    graph, watch = _outline(model, config["model_type"]), _Watch()
    graph.experts = find_experts(model, graph.blocks)
    for layer, experts in graph.experts.items():
        model.get_submodule(experts.module).forward = partial(_note_experts, watch.routes, layer, experts.module)
    for layer, block in enumerate(model.get_submodule(graph.blocks)):
        block.forward = partial(watch.block, layer, block.forward)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(partial(watch.linear, f"{name}.weight"))
    _, seen = run_without_weights(model, use_cache=False)
    if not watch.order or watch.order != sorted(set(watch.order)):
        raise unsupported(graph.model_type, "its blocks do not run once each, in order")
    if graph.head not in watch.inputs:
        raise unsupported(graph.model_type, "its logits do not come from a linear head")
    rows = graph.shapes[graph.embedding][0]
    tables = dict.fromkeys(graph.ties.get(name, name) for name in seen.tables)
    graph.tables = [name for name in tables if 2 * graph.shapes[name][0] >= rows]
    graph.returns, graph.experts = watch.returns, {k: v for k, v in graph.experts.items() if k in watch.routes}
    routed = tuple(f"{experts.module}." for experts in graph.experts.values())
    graph.used = {graph.ties.get(name, name) for name in seen.used} | {
        name for name in graph.shapes if name.startswith(routed)
    }
    inputs = (name for name in graph.tables if name != graph.embedding and graph.layer_of(name) is None)
    graph.state_width = watch.width + sum(graph.shapes[name][1] for name in inputs)
    for layer in watch.order:
        _read_block(graph, layer, watch, seen.inputs)
    _check_quantizable(graph)
    return graph


def _outline(model: Any, model_type: str) -> Graph:
    """What can be seen without running it."""
    state, modules = model.state_dict(keep_vars=True), {id(module): name for name, module in model.named_modules()}
    try:
        tables = model.get_input_embeddings(), model.get_output_embeddings()
    except MODEL_ERRORS:
        tables = None, None
    embedding, head = (f"{modules.get(id(table))}.weight" for table in tables)
    if embedding not in state or head not in state:
        raise unsupported(model_type, "it has no single embedding and output head")
    first = {id(tensor): name for name, tensor in reversed(state.items())} | {id(state[embedding]): embedding}
    blocks = find_blocks(model, embedding)
    return Graph(
        model_type,
        model_type in SEEING,
        blocks,
        embedding,
        head,
        len(model.get_submodule(blocks)),
        shapes={name: tuple(tensor.shape) for name, tensor in state.items()},
        used=set(),
        ties={name: first[id(tensor)] for name, tensor in state.items() if first[id(tensor)] != name},
        conversions=get_model_conversion_mapping(model),
        base_prefix=model.base_model_prefix,
    )


class _Watch:
    """What the blocks, linears and experts were given, and gave."""

    def __init__(self) -> None:
        self.order: list[int] = []
        self.width = 0
        self.returns: dict[int, Returns] = {}
        #: Per block: the origins of its hidden state and of whatever else it hands on.
        self.outputs: dict[int, tuple[Origin, Origin]] = {}
        self.inputs: dict[str, Tensor] = {}
        self.routes: dict[int, list[Origin]] = {}

    def block(self, layer: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = placed(args, kwargs)
        for tensor in given.values():
            mark(tensor, {TOKENS: None} if TOKENS in origin(tensor) else {})
        state = {id(own): own.numel() for own in given.values() if origin(own) and own.is_floating_point()}
        self.width = max(self.width, sum(state.values()) // PROBE_TOKENS)
        result = forward(*args, **kwargs)
        hidden, *others = leaves(result)
        self.order.append(layer)
        self.outputs[layer] = origin(hidden), origin(*others, *leaves((args, kwargs)))
        self.returns[layer] = Returns.of(result, args, kwargs, given)
        return result

    def linear(self, name: str, _module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args and isinstance(output, Tensor):
            self.inputs[name] = args[0]


def _read_block(graph: Graph, layer: int, watch: _Watch, inputs: dict[str, Origin]) -> None:
    """Sort a block's linears into sublayers. Each is a writer, and all that leads to it from the residual stream."""
    start, (output, handed) = f"{graph.blocks}.{layer}.", watch.outputs[layer]
    own = {name: found for name, found in inputs.items() if name.startswith(start)}
    if layer in graph.experts:
        _read_experts(graph, layer, watch.routes[layer], own, output, handed)
    shared = {*graph.ties, *graph.ties.values()}
    linears = [name for name in own if name in watch.inputs and name not in graph.choosers and name not in shared]
    # A name may only protect a linear.
    linears = [name for name in linears if role_of(name.removeprefix(start)) in (*QUANTIZABLE, Role.OTHER)]
    writers = [name for name in linears if name in output and own[name].keys() & own.keys() - output.keys()]
    writers = writers or [name for name in linears if name in output]
    readers = handed, *own.values(), *watch.routes.get(layer, ())
    for writer in writers:
        role = Role.ATTENTION if MIXING in own[writer] else Role.SHARED_EXPERT if layer in graph.experts else Role.MLP
        members = _upstream([writer], own, stop={*output})
        by_input = defaultdict(list)
        for name in (name for name in linears if name in own[writer] and role is not Role.ATTENTION):
            by_input[id(watch.inputs[name]), name.rsplit(".", 2)[0]].append(name)
        pairs = {name: tuple(sorted(pair)) for pair in by_input.values() if len(pair) == 2 for name in pair}
        for name in (name for name in linears if name in members and name not in graph.linears):
            read = any(key in found for found in readers for key in (name, CHOICE + name))
            is_last_op = bool(output.get(name)) and not read
            graph.linears[name] = Linear(role, writer, pairs.get(name, ()), output.get(name), is_last_op)
    choices = [key[1:] for found in (*own.values(), handed) for key in found if key[1:] in own and key[0] == CHOICE]
    for name in _upstream(choices, own, stop={*graph.linears}) - graph.linears.keys():
        graph.choosers.setdefault(name, Role.INDEXER)


def _read_experts(
    graph: Graph, layer: int, route: list[Origin], inputs: dict[str, Origin], output: Origin, handed: Origin
) -> None:
    experts = graph.experts[layer]
    if len(route) != 3:
        raise unsupported(graph.model_type, f"{experts.module} runs more than once in a block")
    x, choice, top_k = route
    if not top_k["top_k"]:
        raise BitwrightError("config.json sends each token to none of the experts. Restore the original file.")
    deciding = {key.removeprefix(CHOICE) for key in choice} - x.keys()
    deciding = _upstream([key for key in deciding if key in graph.shapes], inputs, stop={*x, *output})
    for name in deciding:
        is_bias = graph.shapes[name] == (experts.count,) and CHOICE + name in choice
        graph.choosers[name] = Role.SELECTION_BIAS if is_bias else Role.ROUTER
    # Then the experts' output can be added after the block has run, which saves running it again.
    last = not any(experts.module in found for found in (handed, *inputs.values()))
    routers = [name for name in deciding if name in inputs and inputs[name].keys() == x.keys()]
    graph.experts[layer] = replace(
        experts,
        top_k=int(top_k["top_k"] or 0),
        gain=output.get(experts.module) if last else None,
        router=next((name for name in routers if graph.shapes[name] == (experts.count, experts.hidden)), None),
    )


def _upstream(names: list[str], inputs: dict[str, Origin], stop: set[str]) -> set[str]:
    """These, and the matrices that lead to them."""
    found = list(names)
    for name in found:
        found += [key for key in inputs.get(name, ()) if key in inputs and key not in stop and key not in found]
    return set(found)


def _check_quantizable(graph: Graph) -> None:
    sizes = {name: torch.Size(graph.shapes[name]).numel() for name in graph.used - {*graph.tables, graph.head}}
    sizes = {name: size for name, size in sizes.items() if graph.layer_of(name) is not None}
    known = {*graph.linears, *(name for experts in graph.experts.values() for name in experts.parameters)}
    others = {name: size for name, size in sizes.items() if name not in known}
    if 2 * sum(others.values()) > sum(sizes.values()):
        largest = max(sorted(others), key=others.__getitem__)
        raise unsupported(graph.model_type, f"most of its weights, such as {largest}, are not linears or experts")
