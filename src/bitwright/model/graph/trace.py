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
    IMAGE_TEXT,
    MODEL_ERRORS,
    Config,
    architecture_json,
    build_meta_model,
    find_blocks,
    first_line,
    unsupported,
)
from bitwright.model.graph.provenance import CHOICE, MIXING, TOKENS, Origin, Provenance, leaves, mark, origin
from bitwright.model.graph.roles import QUANTIZABLE, Role, role_of
from bitwright.model.run.tape import Returns, placed
from bitwright.store.readout import Readout, readout_of

#: The length of the text that a model is traced on.
PROBE_TOKENS = 5


@dataclass(frozen=True)
class RoutedExperts:
    """The form of one block's routed experts, and how the block uses them."""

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
        """The name of the parameter that holds the up projections, and the gates if there are any."""
        return f"{self.module}.{'gate_up_proj' if self.gated else 'up_proj'}"

    @property
    def down(self) -> str:
        """The name of the parameter that holds the down projections."""
        return f"{self.module}.down_proj"

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the two stacks, and of their biases if they have any."""
        return self.up, self.down, *((f"{self.up}_bias", f"{self.down}_bias") if self.biased else ())


def find_experts(model: Any, blocks: str) -> dict[int, RoutedExperts]:
    """Return the routed experts by layer. From here on, each is called with tokens, their choices and their gates."""
    found = {}
    for layer, block in enumerate(model.get_submodule(blocks)):
        for name, module in block.named_modules(prefix=f"{blocks}.{layer}"):
            if type(module).__name__ == "Llama4TextMoe":
                found[layer] = _adapt_llama4(name, module)
            elif hasattr(module, "is_concatenated") and layer not in found:
                count, hidden, width = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
                found[layer] = RoutedExperts(
                    name,
                    count,
                    hidden,
                    width,
                    gated=module.has_gate,
                    interleaved=not module.is_concatenated,
                    transposed=module.is_transposed,
                    biased=module.has_bias,
                    normed=getattr(module, "has_post_expert_norm", False),
                )
    return found


def _adapt_llama4(name: str, moe: Any) -> RoutedExperts:
    """Put Llama 4's experts behind Transformers' experts interface. It is the one current family outside that."""
    moe.forward = partial(_llama4, moe)
    moe.experts._apply_gate = partial(_gate, moe.experts.act_fn)
    count, width, hidden = moe.experts.down_proj.shape
    return RoutedExperts(
        f"{name}.experts",
        count,
        hidden,
        width,
        gated=True,
        interleaved=False,
        transposed=True,
        biased=False,
        scales_input=True,
    )


def _llama4(moe: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, logits = moe.router(x)
    chosen = logits.topk(moe.top_k).indices
    return moe.shared_expert(x) + moe.experts(x, chosen, scores.gather(1, chosen)), logits


def _gate(activation: Any, inner: Tensor) -> Tensor:
    gate, up = inner.chunk(2, -1)
    gated: Tensor = activation(gate) * up
    return gated


@dataclass(frozen=True)
class Linear:
    """The place of one linear in its block."""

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
    """A model's blocks, linears, experts and parameters, which depend on its config alone."""

    model_type: str
    is_multimodal: bool
    #: The list of blocks, and the parameters of the embedding and the head. Only a model that generates has a head.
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
    #: The head of a language model that ranks by the logits of two tokens. Only their rows are used, in float.
    answer_head: str = ""
    #: The tables in which tokens are looked up, the embedding among them.
    tables: list[str] = field(default_factory=list)
    #: By the name of their weight, in the order of use.
    linears: dict[str, Linear] = field(default_factory=dict)
    #: Routers, selection biases and indexers: the parameters that choose experts, or positions to attend to.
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
        """Return the number of the decoder block that a name lies in, if it lies in one."""
        index = name.removeprefix(f"{self.blocks}.").partition(".")[0]
        return int(index) if index.isdecimal() else None


def graph_of(config: Config) -> Graph:
    """Return a config's graph. Each architecture is traced once, so callers share the result."""
    return _trace(architecture_json(config))


@torch.no_grad()
def run_without_weights(
    model: Any, tokens: int = PROBE_TOKENS, watching: TorchFunctionMode | None = None, **options: Any
) -> tuple[Any, Provenance]:
    """Run a meta model on a few tokens, and return its output and the provenance of its tensors."""
    ids = torch.arange(tokens)[None] % PROBE_TOKENS + 3
    provenance = Provenance(dict(model.named_parameters()))
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel():
            parameter.as_strided((), ()).fill_(1)
    try:
        with provenance, watching or nullcontext():
            return model(input_ids=mark(ids, {TOKENS: None}), **options), provenance
    except MODEL_ERRORS as error:
        raise unsupported(model.config.model_type, f"Transformers fails on text alone: {first_line(error)}") from error


def traceable_model(config: Config) -> Any:
    """Return a meta model that `run_without_weights` can take."""
    model = build_meta_model(config)
    for layer, experts in find_experts(model, graph_of(config).blocks).items():
        model.get_submodule(experts.module).forward = partial(_note_experts, {}, layer, experts.module)
    return model


def _note_experts(notes: dict[int, list[Origin]], layer: int, name: str, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Stand in for a block's experts. Note the origins of their input and of their choice, and its size."""
    x, chosen, gates = *args, *kwargs.values()
    notes.setdefault(layer, []).extend([origin(x), origin(chosen, gates), {"top_k": chosen.shape[-1]}])
    return mark(torch.zeros(x.shape), {TOKENS: None, name: 1.0})


@lru_cache(maxsize=16)
def _trace(architecture: str) -> Graph:
    config = json.loads(architecture)
    model = build_meta_model(config)
    graph = _outline(model, config["model_type"], readout_of(config))
    graph.experts = find_experts(model, graph.blocks)
    observer = _Observer()
    observer.attach(model, graph)
    _, provenance = run_without_weights(model, use_cache=False)
    if not observer.order or observer.order != sorted(set(observer.order)):
        raise unsupported(graph.model_type, "its blocks do not run once each, in order")
    if graph.head and graph.head not in observer.inputs:
        raise unsupported(graph.model_type, "its logits do not come from a linear head")

    vocabulary = graph.shapes[graph.embedding][0]
    looked_up = dict.fromkeys(graph.ties.get(name, name) for name in provenance.tables)
    graph.tables = [name for name in looked_up if 2 * graph.shapes[name][0] >= vocabulary]
    if not graph.head:  # An encoder may have nearly as many positions as tokens.
        graph.tables = [graph.embedding]
    graph.returns = observer.returns
    graph.experts = {layer: experts for layer, experts in graph.experts.items() if layer in observer.routes}
    routed = tuple(f"{experts.module}." for experts in graph.experts.values())
    graph.used = {graph.ties.get(name, name) for name in provenance.used}
    graph.used |= {name for name in graph.shapes if name.startswith(routed)}
    other_tables = [name for name in graph.tables if name != graph.embedding and graph.layer_of(name) is None]
    graph.state_width = observer.width + sum(graph.shapes[name][1] for name in other_tables)
    for layer in observer.order:
        _read_block(graph, layer, observer, provenance.inputs)
    _check_quantizable(graph)
    return graph


def _outline(model: Any, model_type: str, readout: Readout | None) -> Graph:
    """Return as much of the graph as can be seen without running the model."""
    state = model.state_dict(keep_vars=True)
    modules = {id(module): name for name, module in model.named_modules()}
    try:
        tables = model.get_input_embeddings(), model.get_output_embeddings()
    except MODEL_ERRORS:
        tables = None, None
    embedding, head = (f"{modules.get(id(table))}.weight" for table in tables)
    needs_head = not readout or bool(readout.answers)
    if embedding not in state or (needs_head and head not in state):
        raise unsupported(model_type, "it has no single embedding and output head")
    # A tied tensor goes by its first name, but the embedding always by its own.
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    first[id(state[embedding])] = embedding
    blocks = find_blocks(model, embedding)
    return Graph(
        model_type,
        model_type in IMAGE_TEXT and not readout,
        blocks,
        embedding,
        "" if readout else head,
        len(model.get_submodule(blocks)),
        shapes={name: tuple(tensor.shape) for name, tensor in state.items()},
        used=set(),
        ties={name: first[id(tensor)] for name, tensor in state.items() if first[id(tensor)] != name},
        conversions=get_model_conversion_mapping(model),
        base_prefix=model.base_model_prefix,
        answer_head=head if readout and readout.answers else "",
    )


class _Observer:
    """Notes what the blocks, linears and experts are given, and what they give."""

    def __init__(self) -> None:
        self.order: list[int] = []
        self.width = 0
        self.returns: dict[int, Returns] = {}
        #: Per block: the origins of its hidden state and of whatever else it hands on.
        self.outputs: dict[int, tuple[Origin, Origin]] = {}
        self.inputs: dict[str, Tensor] = {}
        self.routes: dict[int, list[Origin]] = {}

    def attach(self, model: Any, graph: Graph) -> None:
        for layer, experts in graph.experts.items():
            model.get_submodule(experts.module).forward = partial(_note_experts, self.routes, layer, experts.module)
        for layer, block in enumerate(model.get_submodule(graph.blocks)):
            block.forward = partial(self.block, layer, block.forward)
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(partial(self.linear, f"{name}.weight"))

    def block(self, layer: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = placed(args, kwargs)
        for tensor in given.values():  # Origins begin anew in each block.
            mark(tensor, {TOKENS: None} if TOKENS in origin(tensor) else {})
        state = {
            id(tensor): tensor.numel() for tensor in given.values() if origin(tensor) and tensor.is_floating_point()
        }
        self.width = max(self.width, sum(state.values()) // PROBE_TOKENS)
        result = forward(*args, **kwargs)
        hidden, *others = leaves(result)
        self.order.append(layer)
        self.outputs[layer] = origin(hidden), origin(*others, *leaves((args, kwargs)))
        self.returns[layer] = Returns.of(result, args, kwargs, given)
        return result

    def linear(self, name: str, _module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        # DeBERTa has linears that read only its table of positions.
        if args and isinstance(output, Tensor) and TOKENS in origin(args[0]):
            self.inputs[name] = args[0]


def _read_block(graph: Graph, layer: int, observer: _Observer, all_inputs: dict[str, Origin]) -> None:
    """Sort a block's linears into sublayers, and find its routers and indexers.

    A sublayer is a linear that writes to the residual stream, and all that leads to it from the stream.
    """
    prefix = f"{graph.blocks}.{layer}."
    output, handed_on = observer.outputs[layer]
    inputs = {name: found for name, found in all_inputs.items() if name.startswith(prefix)}
    if layer in graph.experts:
        _read_experts(graph, layer, observer.routes[layer], inputs, output, handed_on)
    tied = {*graph.ties, *graph.ties.values()}
    linears = [name for name in inputs if name in observer.inputs and name not in graph.choosers and name not in tied]
    # A name may only protect a linear.
    linears = [name for name in linears if role_of(name.removeprefix(prefix)) in (*QUANTIZABLE, Role.OTHER)]
    in_output = [name for name in linears if name in output]
    inner_matrices = inputs.keys() - output.keys()
    writers = [name for name in in_output if inputs[name].keys() & inner_matrices] or in_output
    read_in_block = [handed_on, *inputs.values(), *observer.routes.get(layer, ())]

    for writer in writers:
        if MIXING in inputs[writer]:
            role = Role.ATTENTION
            pairs = {}
        else:
            role = Role.SHARED_EXPERT if layer in graph.experts else Role.MLP
            pairs = _gate_up_pairs([name for name in linears if name in inputs[writer]], observer)
        members = _upstream([writer], inputs, stop={*output})
        for name in linears:
            if name in members and name not in graph.linears:
                is_read = any(name in found or CHOICE + name in found for found in read_in_block)
                is_last_op = bool(output.get(name)) and not is_read
                graph.linears[name] = Linear(role, writer, pairs.get(name, ()), output.get(name), is_last_op)

    keys = [key for found in (*inputs.values(), handed_on) for key in found]
    choices = [key.removeprefix(CHOICE) for key in keys if key.startswith(CHOICE)]
    choosing = _upstream([name for name in choices if name in inputs], inputs, stop={*graph.linears})
    for name in choosing - graph.linears.keys():
        graph.choosers.setdefault(name, Role.INDEXER)


def _gate_up_pairs(linears: list[str], observer: _Observer) -> dict[str, tuple[str, ...]]:
    """Return each linear's pair, where just two linears of one module read the same tensor."""
    by_input = defaultdict(list)
    for name in linears:
        module = name.rsplit(".", 2)[0]
        by_input[id(observer.inputs[name]), module].append(name)
    return {name: tuple(sorted(pair)) for pair in by_input.values() if len(pair) == 2 for name in pair}


def _read_experts(
    graph: Graph, layer: int, route: list[Origin], inputs: dict[str, Origin], output: Origin, handed_on: Origin
) -> None:
    """Find a block's router and selection biases, and what the block does with its experts' output."""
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
    last = not any(experts.module in found for found in (handed_on, *inputs.values()))
    routers = [name for name in deciding if name in inputs and inputs[name].keys() == x.keys()]
    graph.experts[layer] = replace(
        experts,
        top_k=int(top_k["top_k"] or 0),
        gain=output.get(experts.module) if last else None,
        router=next((name for name in routers if graph.shapes[name] == (experts.count, experts.hidden)), None),
    )


def _upstream(names: list[str], inputs: dict[str, Origin], stop: set[str]) -> set[str]:
    """Return these matrices and those that lead to them, without passing through any in `stop`."""
    found = list(names)
    for name in found:
        found += [key for key in inputs.get(name, ()) if key in inputs and key not in stop and key not in found]
    return set(found)


def _check_quantizable(graph: Graph) -> None:
    """Refuse a model in whose blocks most values belong to neither linears nor experts."""
    sizes = {name: torch.Size(graph.shapes[name]).numel() for name in graph.used - {*graph.tables, graph.head}}
    sizes = {name: size for name, size in sizes.items() if graph.layer_of(name) is not None}
    known = {*graph.linears, *(name for experts in graph.experts.values() for name in experts.parameters)}
    others = {name: size for name, size in sizes.items() if name not in known}
    if 2 * sum(others.values()) > sum(sizes.values()):
        largest = max(sorted(others), key=others.__getitem__)
        raise unsupported(graph.model_type, f"most of its weights, such as {largest}, are not linears or experts")
