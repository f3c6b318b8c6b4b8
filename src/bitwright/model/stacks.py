"""Recognize a layer's experts in any of the layouts that checkpoints use."""

import re
from collections.abc import Mapping

from bitwright.errors import BitwrightError
from bitwright.model.roles import Role
from bitwright.model.weight import NUMBERED, Weight
from bitwright.store.header import TensorInfo

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

_ALIASES = {numbered: named for named, numbered in NUMBERED.items()}
_ALIASES |= {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
_STORED = re.compile(
    r"(?:experts\.|switch_mlp\.)?(?:(?P<expert>\d{1,6})\.)?"
    r"(?P<projection>(?:gate_up|gate|up|down)_proj|w[123]|(?:input|output)_linear)(?:\.weight)?"
)


def stack_experts(
    parent: str, layer: int, stored: Mapping[str, TensorInfo], count: int, hidden: int, interleaved: bool
) -> list[Weight]:
    """Gate, up and down stacks from the expert tensors under `parent`: per expert, stacked, or fused either way."""
    found: dict[str, dict[int | None, str]] = {}
    for name in stored:
        match = _STORED.fullmatch(name.partition(f".{layer}.")[2].partition(".")[2])
        if not match:
            raise BitwrightError(f"{name} is not in a known expert layout. Save the model with Transformers.")
        expert = int(match["expert"]) if match["expert"] else None
        found.setdefault(_ALIASES.get(match["projection"], match["projection"]), {})[expert] = name
    fused = "gate_up_proj" in found
    expected = ("gate_up_proj", "down_proj") if fused else PROJECTIONS
    sources = {kind: _in_order(parent, kind, found.get(kind, {}), count) for kind in expected}
    if sum(map(len, sources.values())) != len(stored):
        raise BitwrightError(f"{parent} stores some experts twice. Remove the stale tensors or shard.")
    shapes = {kind: _stack_shape(names, stored, count) for kind, names in sources.items()}

    # One of the two can be square, but never both, so together they settle the order of the axes.
    width = shapes["down_proj"][0] * shapes["down_proj"][1] // hidden
    plain = dict.fromkeys(expected, (width * (2 if fused else 1), hidden)) | {"down_proj": (hidden, width)}
    transposed = shapes != plain
    if transposed and shapes != {kind: shape[::-1] for kind, shape in plain.items()}:
        raise BitwrightError(f"The experts of {parent} do not fit a hidden size of {hidden}. Restore config.json.")

    def stack(kind: str) -> Weight:
        names = sources.get(kind) or sources["gate_up_proj"]
        shape = (count, hidden, width) if kind == "down_proj" else (count, width, hidden)
        step = 2 if fused and interleaved and kind != "down_proj" else 1
        first_row = (1 if interleaved else width) if fused and kind == "up_proj" else 0
        name = f"{parent}.experts.{kind}.weight"
        return Weight(name, Role.EXPERT, layer, shape, stored[names[0]].dtype, names, transposed, first_row, step)

    return [stack(kind) for kind in PROJECTIONS]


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
