"""Share a machine's memory between the weights, the KV cache and the runtime's buffers."""

import math
from dataclasses import replace
from typing import NamedTuple

from bitwright.allocate.axquant.schema import KvCache, KvLayer
from bitwright.allocate.plan import MemoryPlan
from bitwright.formats.base import Format
from bitwright.formats.memory import CachePrecision, RuntimeMemory
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory

#: The cache keeps so many bits while it takes at most this share of the memory, or leaves the weights this bpw.
KEPT_WHILE = {16: (0.15, 6.0), 8: (0.35, 3.5), 4: (1.0, 0.0)}
#: A prompt is read in smaller batches where the buffers would take more of the memory than this.
BUFFER_SHARE = 0.1

_REASONS = {
    "full": "keys and values, at the runtime's one setting for all layers",
    "sliding": "keys and values of a sliding layer, at the runtime's one setting for all layers",
    "latent": "a latent cache, which is compressed already",
    "recurrent": "nothing in it grows with the context",
}


class Setup(NamedTuple):
    """One way to start the runtime, and the bytes that it then needs beside the weights."""

    precision: CachePrecision
    batch: int
    cache: int
    buffers: int

    @property
    def nbytes(self) -> int:
        return self.cache + self.buffers


def context_to_fit(target: Format, asked: int | None, default: int) -> int:
    """Return the context for `--fit`: the one asked for, or else `default` within the limits of model and runtime."""
    if asked:
        target.check_context(asked)
        return asked
    return target.default_context(target.inventory.longest(default))


def weight_budget(target: Format, memory: int, context: int, smallest: int) -> int:
    """The bytes that the weights may take. It is less than `smallest` only if no set-up leaves them that."""
    runtime = target.runtime_memory()
    setups = _setups(runtime, target.inventory, context)
    for setup in setups:
        room, (share, bpw) = memory - setup.nbytes, KEPT_WHILE[setup.precision.bits]
        modest = setup.buffers <= BUFFER_SHARE * memory or setup.batch == runtime.batches[-1]
        cheap = setup.cache <= share * memory or 8 * room >= bpw * target.parameters
        if room >= smallest and modest and (cheap or setup.precision == runtime.precisions[-1]):
            return room
    return memory - setups[-1].nbytes


def plan_memory(target: Format, memory: int, context: int, weights: int) -> tuple[MemoryPlan, KvCache]:
    """The most exact cache, and then the largest batch, that weights of so many bytes leave room for."""
    runtime = target.runtime_memory()
    setups = _setups(runtime, target.inventory, context)
    precision, batch, cache, buffers = next((s for s in setups if weights + s.nbytes <= memory), setups[-1])
    command = runtime.command and f"{runtime.command.format(context=context, batch=batch)} {precision.flags}".strip()
    positions = target.inventory.longest(context)
    warnings = {
        "That does not fit.": weights + cache + buffers > memory,
        "The quantized cache adds a loss, which only the measured KL includes.": precision.bits < 16,
        "The cache of this type of model is unknown, and is not counted.": not cache,
        f"The model's config gives it only {positions:,} positions.": positions < context,
        "What the towers need to read images or audio is not counted.": target.inventory.has_towers,
        runtime.advice or "": runtime.advice,
    }
    bits, group = precision.bits, precision.group
    layers = [
        KvLayer(layer_index=index, bits=bits if layer.per_token else 16, group_size=group, reason=_REASONS[layer.kind])
        for index, layer in enumerate(runtime.layers)
    ]
    return (
        MemoryPlan(
            fit_bytes=memory,
            context=context,
            cache_bytes=cache,
            buffer_bytes=buffers,
            runtime=runtime.name,
            command=command,
        ),
        KvCache(
            allocation_basis="architecture-prior",
            default_bits=bits,
            default_group_size=group,
            warnings=[warning for warning, applies in warnings.items() if applies],
            layers=layers,
        ),
    )


def _setups(runtime: RuntimeMemory, inventory: Inventory, context: int) -> list[Setup]:
    """From the largest to the smallest."""
    return [
        Setup(p, batch, _cache_bytes(runtime, context, batch, p), _buffer_bytes(runtime, inventory, context, batch))
        for p in runtime.precisions
        for batch in runtime.batches
    ]


def _cache_bytes(runtime: RuntimeMemory, context: int, batch: int, precision: CachePrecision) -> int:
    """A sliding layer holds the batch that is being read as well as its window."""
    layers = (replace(c, window=c.window and _allocated(runtime, c.window + batch)) for c in runtime.layers)
    return sum(layer.nbytes(_allocated(runtime, context), precision.stored) for layer in layers)


def _buffer_bytes(runtime: RuntimeMemory, inventory: Inventory, context: int, batch: int) -> int:
    """An estimate: a batch's logits, activations, mask and scores, and one layer's cache as it is decoded or grown."""
    blocks = (w for w in inventory.weights.values() if w.quantizable and w.layer is not None)
    widest = max((max(w.shape[-2:]) * (inventory.top_k if w.stacked else 1) for w in blocks), default=0)
    tokens, width = _allocated(runtime, context), runtime.precisions[0].stored
    heads = count(inventory.config, "num_attention_heads", "n_head", "n_heads") or 1
    activations = 4 * (inventory.vocabulary + 4 * widest + 8 * inventory.hidden)
    attention = tokens * (6 + runtime.holds_scores * 2 * heads * int(width) // 8)
    return min(batch, context) * (activations + attention) + max(c.nbytes(tokens, width) for c in runtime.layers)


def _allocated(runtime: RuntimeMemory, tokens: int) -> int:
    return math.ceil(tokens / runtime.step) * runtime.step
