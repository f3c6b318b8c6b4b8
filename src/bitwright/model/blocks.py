"""A model cut into entry, blocks and exit, of which only the part in use holds weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bitwright.backend.threads import overlapped
from bitwright.model.attention import MatmulAttention
from bitwright.model.experts import CHUNK_TOKENS, Experts, ExpertTap, ResidentExperts, Route
from bitwright.model.registry import unsupported
from bitwright.model.roles import TOWERS, Role, role_of
from bitwright.model.skeleton import build_skeleton
from bitwright.model.weight import Weight
from bitwright.model.weights import Weights

Part = int | Literal["entry", "exit", "towers"]
#: What the processor made of one window's images. Empty for a window of text.
Images = dict[str, Tensor]

_LOAD_ELEMENTS = 1 << 22


@contextmanager
def replaced(owner: nn.Module, name: str, stand_in: nn.Module) -> Iterator[None]:
    """Put another module in the place of a submodule for a while."""
    original = owner.get_submodule(name)
    owner.set_submodule(name, stand_in)
    try:
        yield
    finally:
        owner.set_submodule(name, original)


@dataclass(frozen=True)
class Chunk:
    """A run of windows that are computed together, and what the model passes to each block for them."""

    windows: slice
    arguments: list[tuple[Any, Any]]
    #: What the model adds to a block's output before the next: a vision tower's deeper features.
    additions: dict[int, Tensor]


@dataclass
class Stream:
    """Windows on their way through the blocks."""

    hidden: Tensor  # [windows, length, hidden]
    chunks: list[Chunk]
    #: What a block hands to the next besides the hidden state, in families that do so.
    carried: Tensor | None = None


class _Entered(Exception):
    """The last block has been reached."""


class _Relay(nn.Module):
    """Stands in for a block: notes what the model passes to it, and returns zeros, or `output` if there is one."""

    def __init__(self, output: Tensor | None, paired: bool) -> None:
        super().__init__()
        self.output, self.paired, self.stops, self.calls = output, paired, False, 0

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.received, self.arguments, self.calls = hidden_states, (args, kwargs), self.calls + 1
        if self.stops:
            raise _Entered
        if self.output is None:
            self.output = hidden_states.new_zeros(()).expand_as(hidden_states)
        return (self.output, None) if self.paired else self.output


class BlockModel:
    """The model's own forward pass does whatever comes before and after the blocks, with relays in their place."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.device = weights, weights.device
        self.inventory = weights.inventory
        self.family = weights.inventory.family
        self.module = build_skeleton(self.inventory, self.device)
        for name, parameter in list(self.module.named_parameters()):
            self._unload(name, parameter.shape)
        self._parts: dict[Part, list[Weight]] = {}
        for weight in self.inventory.weights.values():
            for part in self._parts_of(weight):
                self._parts.setdefault(part, []).append(weight)
        self.experts = {layer: found for layer in range(self.inventory.layers) if (found := self._experts(layer))}

    @contextmanager
    def loaded(self, *parts: Part) -> Iterator[None]:
        """Hold the weights of these parts. A block's routed experts are not among them."""
        weights = dict.fromkeys(weight for part in parts for weight in self._parts.get(part, ()))
        try:
            for weight in weights:
                self._set(self.family.memory_name(weight.name), self._load(weight))
            yield
        finally:
            for weight in weights:
                self._unload(self.family.memory_name(weight.name), weight.shape)

    @contextmanager
    def whole(self) -> Iterator[list[ResidentExperts]]:
        """Hold all of the language model, so that `module` runs as any other."""
        residents = [ResidentExperts(experts) for experts in self.experts.values()]
        with self.loaded("entry", *range(self.inventory.layers), "exit"), ExitStack() as stack:
            for resident in residents:
                stack.enter_context(self.standing_in(resident.experts, resident))
            yield residents

    @contextmanager
    def standing_in(self, experts: Experts | None, tap: ExpertTap) -> Iterator[None]:
        with ExitStack() as stack:
            if experts:
                stack.enter_context(replaced(self.module, self.family.memory_name(experts.name), tap))
            yield

    def start(self, windows: Tensor, images: Sequence[Images] = ()) -> Stream:
        """The first block's input for token ids [windows, length]."""
        step = 1 if any(images) else max(1, CHUNK_TOKENS // windows.shape[1])
        hidden = torch.empty(*windows.shape, self.inventory.hidden, device=self.device)
        chunks: list[Chunk] = []
        shared: dict[int, list[tuple[Any, Any]]] = {}
        with self.loaded("entry", *(("towers",) if any(images) else ())):
            for first in range(0, len(windows), step):
                part, seen = slice(first, first + step), images[first] if any(images) else {}
                relays = self._enter(windows[part], seen)
                hidden[part], arguments = relays[0].received, [relay.arguments for relay in relays]
                added = {i: b.received for i, (a, b) in enumerate(pairwise(relays)) if b.received is not a.output}
                if (added and not seen) or any(relay.calls != 1 for relay in relays):
                    raise unsupported(self.family.model_type, "its blocks do not simply follow one another")
                chunks.append(
                    Chunk(part, arguments if seen else shared.setdefault(len(hidden[part]), arguments), added)
                )
        return Stream(hidden, chunks)

    @torch.no_grad()
    def check_blocks_are_independent(self) -> None:
        """For an unfamiliar model: its blocks must see the tokens only through the hidden state, and return only it."""
        first, second = (self.start(torch.full((1, 2), token)) for token in (0, 1))
        for ours, theirs in zip(*(tree_leaves(s.chunks[0].arguments) for s in (first, second)), strict=True):
            if not (ours.equal(theirs) if isinstance(ours, Tensor) else isinstance(ours, int | float | str | None)):
                raise unsupported(self.family.model_type, "its blocks share state besides the hidden state")
        with self.loaded(0):
            if not isinstance(self.run_block(0, first, first.chunks[0], first.hidden)[0], Tensor):
                raise unsupported(self.family.model_type, "its blocks return more than the hidden state")

    def embed(self, windows: Tensor) -> Tensor:
        """The first block's input for one chunk of text. Needs `loaded("entry")`."""
        return self._enter(windows, {})[0].received

    def advance(self, layer: int, stream: Stream, steer: Callable[[Route], None] | None = None) -> Route | None:
        """Take a stream through a block, in place. `steer` may overwrite the routing before the experts run."""
        experts, tap, route, carried = self.experts.get(layer), ExpertTap(), None, []
        length, tokens = stream.hidden.shape[1], stream.hidden.flatten(0, 1)

        def run(chunk: Chunk) -> tuple[Chunk, Tensor | None, Route | None]:
            output, handed = self.run_block(layer, stream, chunk, stream.hidden[chunk.windows])
            stream.hidden[chunk.windows] = output + chunk.additions[layer] if layer in chunk.additions else output
            return chunk, handed, tap.route if experts else None

        with self.loaded(layer), self.standing_in(experts, tap), overlapped(run, zip(stream.chunks)) as results:
            for chunk, handed, routed in results:
                carried += [] if handed is None else [handed]
                if routed:
                    route = route or Route(*(field.new_empty(len(tokens), field.shape[1]) for field in routed))
                    for whole, piece in zip(route, routed, strict=True):
                        whole[chunk.windows.start * length : chunk.windows.stop * length] = piece
        stream.carried = torch.cat(carried) if carried else None
        if experts and route:
            if steer:
                steer(route)
            experts.add_output(tokens, route, experts.multiplier, experts.load())
        return route

    def run_block(self, layer: int, stream: Stream, chunk: Chunk, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """A block's output, and what else it hands on. Needs `loaded(layer)` and a stand-in for its experts."""
        args, kwargs = chunk.arguments[layer]
        block = self.module.get_submodule(f"{self.family.blocks}.{layer}")
        with MatmulAttention():
            if self.family.carried is None:
                return block(hidden, *args, **kwargs), None
            handed = None if stream.carried is None else stream.carried[chunk.windows]
            output, handed = block(hidden, *args, **kwargs | {self.family.carried: handed})
        return output, handed

    def leave(self, hidden: Tensor) -> Tensor:
        """The logits for the last block's output. Needs `loaded("exit")`."""
        with replaced(self.module, self.family.blocks, nn.ModuleList(self._relays(hidden))):
            logits: Tensor = self.module(inputs_embeds=hidden.detach().clone(), use_cache=False).logits
        return logits

    def _relays(self, output: Tensor | None) -> list[_Relay]:
        return [_Relay(output, self.family.carried is not None) for _ in range(self.inventory.layers)]

    def _enter(self, windows: Tensor, images: Images) -> list[_Relay]:
        relays = self._relays(None)
        relays[-1].stops = True
        inputs = {name: value.to(self.device) for name, value in {"input_ids": windows, **images}.items()}
        with replaced(self.module, self.family.blocks, nn.ModuleList(relays)), suppress(_Entered):
            self.module(**inputs, use_cache=False)
        return relays

    def _parts_of(self, weight: Weight) -> tuple[Part, ...]:
        if weight.role in (Role.MTP, Role.EXPERT):
            return ()
        if weight.layer is not None or weight.role in TOWERS:
            return ("towers",) if weight.layer is None else (weight.layer,)
        if weight.name == self.family.embedding and not self.inventory.tied:
            return ("entry",)
        return ("exit",) if weight.name == self.family.head else ("entry", "exit")

    def _experts(self, layer: int) -> Experts | None:
        name, setting = f"{self.family.blocks}.{layer}.{self.family.moe}.experts", self.family.residual_multiplier
        if f"{name}.down_proj.weight" not in self.inventory.weights:
            return None
        gate = self.module.get_submodule(self.family.memory_name(name))._apply_gate
        return Experts(self.weights, name, gate, getattr(self.module.config, setting) if setting else 1.0)

    def _load(self, weight: Weight) -> Tensor:
        tensor = torch.empty(weight.shape, device=self.device)
        for part in weight.runs(_LOAD_ELEMENTS):
            tensor[part if weight.shape else ...] = self.weights.load(weight, part)
        return tensor

    def _unload(self, name: str, shape: Sequence[int]) -> None:
        """A model may take its device from its first parameter, which is a tower's, so those stay on the device."""
        device = self.device if role_of(name) in TOWERS else "meta"
        self._set(name, torch.full((), torch.nan, device=device).expand(tuple(shape)))

    def _set(self, name: str, tensor: Tensor) -> None:
        parameter = nn.Parameter(tensor, requires_grad=False)
        tied = self.inventory.tied and name == self.family.embedding
        for target in (name, self.family.head) if tied else (name,):
            owner, _, leaf = target.rpartition(".")
            setattr(self.module.get_submodule(owner), leaf, parameter)
