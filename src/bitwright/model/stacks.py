"""Recognize a layer's experts in any of the layouts that checkpoints use."""

import re
from collections.abc import Mapping

from bitwright.errors import BitwrightError
from bitwright.model.names import Target
from bitwright.model.roles import Role
from bitwright.model.routed import RoutedExperts
from bitwright.model.weight import NUMBERED, Weight
from bitwright.store.header import TensorInfo

_KINDS = {numbered: named for named, numbered in NUMBERED.items()}
_KINDS |= {kind: kind for kind in (*NUMBERED, "gate_up_proj")}
_STORED = re.compile(r"(?:\.experts\.(?P<expert>\d{1,6}))?\.(?P<projection>\w+?)(?:\.weight)?$")


def stack_experts(
    name: str, layer: int, experts: RoutedExperts, stored: Mapping[str, Target], tensors: Mapping[str, TensorInfo]
) -> list[Weight]:
    """The stacks `name`.gate_proj, up_proj and down_proj, from tensors per expert, stacked, or fused either way."""
    found: dict[str, dict[int | None, str]] = {}
    for source, target in stored.items():
        match = _STORED.search(source)
        kind = match and (_KINDS.get(match["projection"]) or _KINDS.get(target.parameter.rpartition(".")[2]))
        if not match or not kind:
            raise BitwrightError(f"{source} is not in a known expert layout. Save the model with Transformers.")
        found.setdefault(kind, {})[int(match["expert"]) if match["expert"] else None] = source
    count, hidden, width = experts.count, experts.hidden, experts.width
    kinds, fused = list(NUMBERED)[not experts.gated :], "gate_up_proj" in found
    plain = dict.fromkeys(["gate_up_proj"] if fused else kinds, (width * (1 + fused), hidden))
    plain["down_proj"] = hidden, width
    sources = {kind: _in_order(name, kind, found.get(kind, {}), count) for kind in plain}
    if sum(map(len, sources.values())) != len(stored):
        raise BitwrightError(f"{name} stores some experts twice. Remove the stale tensors or shard.")
    shapes = {kind: _stack_shape(names, tensors, count) for kind, names in sources.items()}
    # The shapes settle the order of the axes, unless all are square. Then only a bare parameter is as it is in memory.
    as_in_memory = experts.transposed and not sources["down_proj"][0].endswith(".weight")
    transposed = shapes != plain or (as_in_memory and width == hidden and not fused)
    if transposed and shapes != {kind: shape[::-1] for kind, shape in plain.items()}:
        raise BitwrightError(
            f"The experts of {name} do not fit a hidden size of {hidden} and a width of {width}. Restore config.json."
        )

    def stack(kind: str) -> Weight:
        names, down = sources.get(kind) or sources["gate_up_proj"], kind == "down_proj"
        rule = stored[names[0]].converter
        reordered = bool(rule) and any(type(step).__name__ == "Interleave" for step in rule.operations)
        alternate = fused and not down and experts.interleaved != reordered
        return Weight(
            f"{name}.{kind}.weight",
            Role.EXPERT,
            layer,
            (count, hidden, width) if down else (count, width, hidden),
            tensors[names[0]].dtype,
            names,
            fills=(experts.down if down else experts.up,),
            quantizable=True,
            shared_site=f"{name}.gate_up_proj" if experts.gated and not down else None,
            writer=f"{name}.down_proj",
            transposed=transposed,
            first_row=(1 if alternate else width) if fused and kind == "up_proj" else 0,
            row_step=1 + alternate,
        )

    return [stack(kind) for kind in kinds]


def _in_order(parent: str, kind: str, names: dict[int | None, str], count: int) -> tuple[str, ...]:
    if set(names) == {None}:
        return (names[None],)
    if len(names) != count or set(names) != set(range(count)):
        raise BitwrightError(
            f"{parent} has {kind} for {len(names)} experts, but config.json declares {count}. Fetch the model again."
        )
    return tuple(names[expert] for expert in range(count))


def _stack_shape(names: tuple[str, ...], stored: Mapping[str, TensorInfo], count: int) -> tuple[int, ...]:
    first = stored[names[0]].shape
    shape = (len(names), *first) if len(first) == 2 else first
    if len(shape) != 3 or shape[0] != count or any(stored[name].shape != first for name in names):
        raise BitwrightError(f"{names[0]} and its siblings are not {count} equal matrices. Restore config.json.")
    return shape[1:]
