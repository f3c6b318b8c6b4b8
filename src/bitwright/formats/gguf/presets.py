"""Predict the type that each of llama.cpp's presets gives a weight, and from that a preset's size and speed.

A preset such as Q4_K_M has a main type, and gives other types to some matrices by their use and their depth. Where an
importance matrix changes a preset, this module follows the smaller of the two. Speeds come from `speeds.toml`.
"""

import tomllib
from collections import Counter
from enum import Enum, auto
from functools import cache, partial
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.codecs.ggml_types import GGML_TYPES
from bitwright.formats.gguf.preset_names import FLOATS, PRESETS, USUAL, check_preset
from bitwright.formats.gguf.readout import is_of_backbone
from bitwright.model.graph.roles import QUANTIZABLE, TOWERS, Role, role_of
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight

#: Picoseconds of [processors, 2]: for one token of a prompt, and for one that is generated.
Times = NDArray[np.float64]

#: What a type becomes where its block does not divide the width.
_FALLBACKS = {
    **{kind: "IQ4_NL" for kind in GGML_TYPES if kind.startswith("IQ")},
    **dict.fromkeys(("Q2_0", "Q2_K", "Q3_K", "TQ1_0", "TQ2_0"), "Q4_0"),
    **{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"},
}
#: The presets below 3 bits with a codebook, each with the type of the few tensors that it raises.
_LOW_BIT = dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"), "Q2_K") | dict.fromkeys(("IQ2_S", "IQ2_M"), "IQ3_S")
#: The type of an untied embedding, in the presets where it is not the main one.
_EMBEDDING_TYPES = _LOW_BIT | {"IQ3_XXS": "IQ3_S"} | dict.fromkeys(("TQ1_0", "TQ2_0", "Q2_0"), "Q4_K")
#: The same for attention's output projection, and for that in a model with eight experts.
_OUTPUT_TYPES = {"Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
_OUTPUT_TYPES |= dict.fromkeys(("IQ1_S", "IQ1_M"), "IQ2_XXS") | dict.fromkeys(("IQ2_S", "IQ2_M"), "IQ3_S")
_OUTPUT_TYPES_8_EXPERTS = dict.fromkeys(
    (
        *_LOW_BIT,
        "Q2_K",
        "IQ3_XXS",
        "IQ3_XS",
        "IQ3_S",
        "IQ3_M",
        "Q3_K_S",
        "Q3_K_M",
        "IQ4_XS",
        "IQ4_NL",
        "Q4_K_S",
        "Q4_K_M",
    ),
    "Q5_K",
)

#: The presets that a size is compared with, unless one is named.
_LADDER = ("IQ1_S", "IQ2_XXS", "IQ2_M", "IQ3_XXS", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "BF16")
#: Types that were not timed, each with one that runs at much the same speed.
_TIMED_AS = {"F32": "F16", "Q2_0": "Q1_0"}


class _Use(Enum):
    """llama.cpp tells these uses of a matrix apart. `OUTPUT` is attention's output projection."""

    HEAD = auto()
    EMBEDDING = auto()
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    OUTPUT = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    OTHER = auto()


#: A fused projection of queries, keys and values counts as one of values.
_ATTENTION = {
    **dict.fromkeys(("q_proj", "wq", "query", "q_lin"), _Use.QUERY),
    **dict.fromkeys(("k_proj", "wk", "key", "k_lin"), _Use.KEY),
    **dict.fromkeys(
        ("v_proj", "wv", "value", "v_lin", "qkv_proj", "query_key_value", "c_attn", "Wqkv", "in_proj_qkv"), _Use.VALUE
    ),
    "in_proj_qkvz": _Use.VALUE,
}


class _Depth(NamedTuple):
    """A matrix is number `rank`, from 0, of `total` with its use. Presets spend more on the first and the last."""

    rank: int
    total: int

    @property
    def early(self) -> bool:
        """This tells whether the matrix is in the first eighth."""
        return self.rank < self.total // 8

    @property
    def outer(self) -> bool:
        """This tells whether the matrix is in the first or the last eighth."""
        return self.early or self.rank >= 7 * self.total // 8

    @property
    def favoured(self) -> bool:
        """The medium presets raise the first and last eighths, and every third matrix between them."""
        return self.outer or (self.rank - self.total // 8) % 3 == 2


def preset_bytes(inventory: Inventory, preset: str) -> int:
    """Return the bytes of the language model's tensors in a preset. Towers are in a file of their own.

    A scoring head is not counted, since llama.cpp's converter may leave most of it out.
    """
    total = 0
    for name, kind in preset_types(inventory, preset).items():
        weight = inventory.weights[name]
        _, block_weights, block_bytes = GGML_TYPES[kind]
        if weight.role not in TOWERS and is_of_backbone(inventory, weight):
            total += weight.parameters // block_weights * block_bytes
    return total


def nearest_preset(inventory: Inventory, nbytes: int) -> str:
    """Return the usual preset whose size for this model is nearest to `nbytes`."""
    return min(USUAL, key=lambda preset: abs(preset_bytes(inventory, preset) - nbytes))


def preset_types(inventory: Inventory, preset: str) -> dict[str, str]:
    """Return each weight's ggml type in a preset, after the fallbacks for a width that a block does not divide."""
    preset = check_preset(preset)
    ordered = sorted(
        inventory.weights.values(), key=lambda weight: (weight.role is Role.MTP, weight.layer or 0, weight.name)
    )
    uses = {weight: _use(inventory, weight) for weight in ordered}
    value_matrices = sum(use is _Use.VALUE for use in uses.values())

    types = dict.fromkeys(inventory.weights, "F32")
    seen: Counter[_Use] = Counter()
    for weight, use in uses.items():
        if use is None:
            continue
        if use is _Use.VALUE:
            depth = _Depth(seen[use], value_matrices)
        elif inventory.experts and preset not in _LOW_BIT and weight.role is not Role.MTP:
            depth = _Depth(weight.layer or 0, inventory.layers)
        else:
            depth = _Depth(seen[use], inventory.layers)
        kind = _exceptions(inventory, preset, weight, use, depth).get(preset, PRESETS[preset])
        choices = (kind, _FALLBACKS.get(kind, "F16"), "F16")
        types[weight.name] = next(choice for choice in choices if _block_divides(choice, weight))
        seen[use] += 1
    return types


def _block_divides(kind: str, weight: Weight) -> bool:
    return bool(weight.shape[-1] % GGML_TYPES[kind].weights == 0)


def _use(inventory: Inventory, weight: Weight) -> _Use | None:
    """Return what llama.cpp takes a weight for, or None if it leaves the weight in float32."""
    role = role_of(weight.name) if weight.role is Role.MTP else weight.role
    unmeasured = weight.role in (Role.MTP, Role.INDEXER) and role in (*QUANTIZABLE, Role.INDEXER, Role.OTHER)
    if not weight.quantizable and not (unmeasured and len(weight.shape) > 1):
        return None
    if role in (Role.HEAD, Role.EMBEDDING):
        # llama.cpp takes the embedding for the head in any file without one.
        return _Use.HEAD if role is Role.HEAD or inventory.tied or inventory.readout else _Use.EMBEDDING
    if role in (Role.MLP, Role.EXPERT, Role.SHARED_EXPERT):
        if weight.writes_residual or weight.part in ("down_proj", "w2"):
            return _Use.DOWN
        return _Use.GATE if weight.part in ("gate_proj", "w1") else _Use.UP
    recurrent = weight.part == "out_proj" and not weight.module.endswith(("self_attn.out_proj", "attention.out_proj"))
    if role is Role.ATTENTION and (weight.writes_residual or weight.part == "o_proj") and not recurrent:
        return _Use.OUTPUT
    return _ATTENTION.get(weight.part, _Use.OTHER)


def _exceptions(inventory: Inventory, preset: str, weight: Weight, use: _Use, depth: _Depth) -> dict[str, str]:
    """Return a table, valid for `preset`, of the presets that give this matrix another type than their main one."""
    eight_experts = inventory.experts == 8
    if preset in (*FLOATS, "MXFP4_MOE"):
        return {"MXFP4_MOE": "MXFP4"} if len(weight.shape) == 3 else {}
    if use is _Use.HEAD:
        if preset == "Q8_0" or not _block_divides(PRESETS[preset], weight):
            return {preset: "Q8_0"}
        return {preset: "Q5_K" if preset in (*_LOW_BIT, "IQ3_XXS") else "Q6_K"}
    if use is _Use.EMBEDDING:
        return _EMBEDDING_TYPES
    if use in (_Use.KEY, _Use.VALUE) and eight_experts:
        return {preset: "Q4_K" if preset in _LOW_BIT else "Q8_0"}
    if use in (_Use.QUERY, _Use.KEY):
        return {"IQ3_XXS": "IQ2_S", "IQ3_XS": "IQ3_XXS"}
    if use is _Use.VALUE:
        return _value_exceptions(inventory, preset, depth)
    if use is _Use.OUTPUT:
        return _OUTPUT_TYPES_8_EXPERTS if eight_experts else _OUTPUT_TYPES
    if use in (_Use.GATE, _Use.UP):
        return {} if depth.outer else {"IQ3_XS": "IQ3_XXS"}
    if use is _Use.DOWN:
        return _down_exceptions(depth, eight_experts)
    return {}


def _down_exceptions(depth: _Depth, eight_experts: bool) -> dict[str, str]:
    raised = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if depth.rank < depth.total // 16 else "Q4_K", "Q3_K_L": "Q5_K"}
    if depth.favoured:
        raised |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
        if eight_experts:
            raised["IQ3_M"] = "Q4_K"
    if depth.early:
        raised |= _LOW_BIT | {"Q2_K_S": "Q4_K", "IQ3_M": "Q4_K", "Q4_K_S": "Q5_K"}
    return raised


def _value_exceptions(inventory: Inventory, preset: str, depth: _Depth) -> dict[str, str]:
    heads = count(inventory.config, "num_attention_heads") or 1
    # Where four or more query heads share each value head, values are small, and cheap to raise.
    grouped_query = heads >= 4 * (count(inventory.config, "num_key_value_heads") or heads)
    if preset in _LOW_BIT:
        return {preset: "Q4_K"} if grouped_query or inventory.experts >= 4 else _LOW_BIT
    raised = {"Q2_K": "Q3_K", "IQ3_M": "Q4_K", "Q3_K_M": "Q5_K" if depth.rank < 2 else "Q4_K", "Q3_K_L": "Q5_K"}
    if grouped_query:
        raised |= dict.fromkeys(("Q2_K", "Q2_K_S", "IQ3_XXS", "IQ3_XS", "IQ3_S"), "Q4_K")
        raised |= {"IQ4_XS": "Q5_K", "IQ4_NL": "Q5_K"}
    if depth.favoured:
        raised |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
    if depth.rank < 4:
        raised["Q4_K_S"] = "Q5_K"
    seventy_billion = grouped_query and inventory.layers == 80
    if seventy_billion and raised.get(preset, PRESETS[preset]) in ("Q3_K", "Q4_K"):
        return {preset: "Q5_K"}
    return raised


def weight_times(inventory: Inventory, weight: Weight, kind: str) -> Times:
    """Return the time that a token spends on a weight of this ggml type.

    An embedding that is only looked up costs nothing, and a whole prompt meets the head only once.
    """
    if not weight.quantizable:
        return no_time()
    head = inventory.graph.embedding if inventory.tied else inventory.graph.head
    if weight.name == head:
        uses = (0, 1)
    elif weight.is_table:
        uses = (0, 0)
    else:
        uses = (1, 1)
    active_share = inventory.top_k / inventory.experts if weight.stacked else 1
    per_parameter = _picoseconds(_TIMED_AS.get(kind, kind))[:, int(weight.stacked)]
    times: Times = per_parameter * uses * (weight.parameters * active_share)
    return times


def preset_times(inventory: Inventory, preset: str | None, nbytes: int) -> Times:
    """Return a token's time in a preset or, without one, interpolated between the presets on each side of `nbytes`."""
    if preset:
        types = preset_types(inventory, preset)
        return sum((weight_times(inventory, inventory.weights[name], kind) for name, kind in types.items()), no_time())
    ladder = sorted((preset_bytes(inventory, name), name) for name in _LADDER)
    sizes = [size for size, _ in ladder]
    times = np.stack([preset_times(inventory, name, 0) for _, name in ladder], -1)
    return np.apply_along_axis(partial(np.interp, nbytes, sizes), -1, times)


def no_time() -> Times:
    """Return times of zero, to start a sum from."""
    return np.zeros_like(_picoseconds("F16")[:, 0])


@cache
def _picoseconds(kind: str) -> Times:
    """Return a type's time per parameter as [processors, 2, 2], whose second axis is for a matrix and for a stack."""
    tables = tomllib.loads(files(__package__).joinpath("speeds.toml").read_text(encoding="utf-8"))
    return np.array([table[kind] for table in tables.values()])
