"""The type that each of llama.cpp's presets gives a weight, and so its size.

Where an importance matrix changes a preset, this is the smaller of the two.
"""

import tomllib
from collections import Counter
from enum import Enum
from functools import cache, partial
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from gguf.constants import GGML_QUANT_SIZES
from numpy.typing import NDArray

from bitwright.errors import BitwrightError
from bitwright.model.graph.roles import QUANTIZABLE, TOWERS, Role, role_of
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight

FLOATS = ("BF16", "F16", "F32")
#: Those that people choose a size by, each with its main type.
USUAL = {
    **{name: name for name in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS")},
    **{"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "Q2_K": "Q2_K", "Q2_K_S": "Q2_K", "IQ3_XXS": "IQ3_XXS"},
    **dict.fromkeys(("IQ3_XS", "IQ3_S", "IQ3_M"), "IQ3_S"),
    **dict.fromkeys(("Q3_K_S", "Q3_K_M", "Q3_K_L"), "Q3_K"),
    **{"IQ4_XS": "IQ4_XS", "Q4_K_S": "Q4_K", "Q4_K_M": "Q4_K", "Q5_K_S": "Q5_K", "Q5_K_M": "Q5_K"},
    **{"Q6_K": "Q6_K", "Q8_0": "Q8_0"},
}
PRESETS = {
    **USUAL,
    **{name: name for name in ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *FLOATS)},
    "MXFP4_MOE": "Q8_0",
}

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
#: Weights and bytes per block. The gguf package lacks Q2_0.
_BLOCKS = {kind.name: sizes for kind, sizes in GGML_QUANT_SIZES.items()} | {"Q2_0": (64, 18)}
#: What a type becomes where its block does not divide the width.
_NARROW = {
    **{kind: "IQ4_NL" for kind in _BLOCKS if kind.startswith("IQ")},
    **dict.fromkeys(("Q2_0", "Q2_K", "Q3_K", "TQ1_0", "TQ2_0"), "Q4_0"),
    **{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"},
}
#: The presets below 3 bits with a codebook, each with the type of the few tensors that it raises.
_LOW = dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"), "Q2_K") | dict.fromkeys(("IQ2_S", "IQ2_M"), "IQ3_S")
_TABLES = _LOW | {"IQ3_XXS": "IQ3_S"} | dict.fromkeys(("TQ1_0", "TQ2_0", "Q2_0"), "Q4_K")
_OUTPUTS = {"Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
_OUTPUTS |= dict.fromkeys(("IQ1_S", "IQ1_M"), "IQ2_XXS") | dict.fromkeys(("IQ2_S", "IQ2_M"), "IQ3_S")
_OUTPUTS_OF_EIGHT = dict.fromkeys(
    (*_LOW, "Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "Q3_K_S", "Q3_K_M", "IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M"),
    "Q5_K",
)


class _Use(Enum):
    HEAD, TABLE, QUERY, KEY, VALUE, OUTPUT, GATE, UP, DOWN, OTHER = range(10)


_ATTENTION = {
    **dict.fromkeys(("q_proj", "wq"), _Use.QUERY),
    **dict.fromkeys(("k_proj", "wk"), _Use.KEY),
    **dict.fromkeys(("v_proj", "wv", "qkv_proj", "query_key_value", "c_attn", "Wqkv", "in_proj_qkv"), _Use.VALUE),
    "in_proj_qkvz": _Use.VALUE,
}


class _Place(NamedTuple):
    """A matrix is the `rank`th of `total`, from 0."""

    rank: int
    total: int

    @property
    def early(self) -> bool:
        return self.rank < self.total // 8

    @property
    def outer(self) -> bool:
        return self.early or self.rank >= 7 * self.total // 8

    @property
    def favoured(self) -> bool:
        return self.outer or (self.rank - self.total // 8) % 3 == 2


def check_preset(preset: str) -> str:
    """Returns llama.cpp's own spelling."""
    name = _ALIASES.get(str(preset).upper(), str(preset).upper())
    if name not in PRESETS:
        raise BitwrightError(
            f"{preset!r} is not one of llama.cpp's presets. Use --like with one of: {', '.join(PRESETS)}."
        )
    return name


def preset_bytes(inventory: Inventory, preset: str) -> int:
    """Of the language model. Towers are in a file of their own."""
    weights = ((inventory.weights[name], _BLOCKS[kind]) for name, kind in preset_types(inventory, preset).items())
    return sum(weight.parameters // block * size for weight, (block, size) in weights if weight.role not in TOWERS)


def nearest_preset(inventory: Inventory, nbytes: int) -> str:
    """Among the usual ones."""
    return min(USUAL, key=lambda preset: abs(preset_bytes(inventory, preset) - nbytes))


def preset_type(inventory: Inventory, preset: str, weight: Weight) -> str:
    """For many weights, `preset_types` is faster."""
    return preset_types(inventory, preset)[weight.name]


def preset_types(inventory: Inventory, preset: str) -> dict[str, str]:
    """Each weight's ggml type, after the fallbacks for its width."""
    preset, types, seen = check_preset(preset), dict.fromkeys(inventory.weights, "F32"), Counter[_Use]()
    ordered = sorted(inventory.weights.values(), key=lambda w: (w.role is Role.MTP, w.layer or 0, w.name))
    uses = {weight: use for weight in ordered if (use := _use(inventory, weight))}
    values = sum(use is _Use.VALUE for use in uses.values())
    for weight, use in uses.items():
        by_layer = inventory.experts and use is not _Use.VALUE and preset not in _LOW and weight.role is not Role.MTP
        place = _Place(weight.layer or 0 if by_layer else seen[use], values if use is _Use.VALUE else inventory.layers)
        kind = _raised(inventory, preset, weight, use, place).get(preset, PRESETS[preset])
        choices = (kind, _NARROW.get(kind, "F16"), "F16")
        types[weight.name] = next(choice for choice in choices if weight.shape[-1] % _BLOCKS[choice][0] == 0)
        seen[use] += 1
    return types


def _use(inventory: Inventory, weight: Weight) -> _Use | None:
    """None for what llama.cpp leaves in float32."""
    role = role_of(weight.name) if weight.role is Role.MTP else weight.role
    unmeasured = weight.role in (Role.MTP, Role.INDEXER) and role in (*QUANTIZABLE, Role.INDEXER, Role.OTHER)
    if not weight.quantizable and not (unmeasured and len(weight.shape) > 1):
        return None
    if role in (Role.HEAD, Role.EMBEDDING):
        return _Use.HEAD if role is Role.HEAD or inventory.tied else _Use.TABLE
    if role in (Role.MLP, Role.EXPERT, Role.SHARED_EXPERT):
        if weight.writes_residual or weight.part in ("down_proj", "w2"):
            return _Use.DOWN
        return _Use.GATE if weight.part in ("gate_proj", "w1") else _Use.UP
    recurrent = weight.part == "out_proj" and not weight.module.endswith(("self_attn.out_proj", "attention.out_proj"))
    if role is Role.ATTENTION and (weight.writes_residual or weight.part == "o_proj") and not recurrent:
        return _Use.OUTPUT
    return _ATTENTION.get(weight.part, _Use.OTHER)


def _raised(inventory: Inventory, preset: str, weight: Weight, use: _Use, place: _Place) -> dict[str, str]:
    """The presets that give such a matrix another type than their main one."""
    eight = inventory.experts == 8
    if preset in (*FLOATS, "MXFP4_MOE"):
        return {"MXFP4_MOE": "MXFP4"} if len(weight.shape) == 3 else {}
    if use is _Use.HEAD:
        if preset == "Q8_0" or weight.shape[-1] % _BLOCKS[PRESETS[preset]][0]:
            return {preset: "Q8_0"}
        return {preset: "Q5_K" if preset in (*_LOW, "IQ3_XXS") else "Q6_K"}
    if use in (_Use.KEY, _Use.VALUE) and eight:
        return {preset: "Q4_K" if preset in _LOW else "Q8_0"}
    if use is _Use.VALUE:
        return _values(inventory, preset, place)
    if use is _Use.DOWN:
        raised = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if place.rank < place.total // 16 else "Q4_K", "Q3_K_L": "Q5_K"}
        if place.favoured:
            raised |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"} | ({"IQ3_M": "Q4_K"} if eight else {})
        return raised | (_LOW | {"Q2_K_S": "Q4_K", "IQ3_M": "Q4_K", "Q4_K_S": "Q5_K"} if place.early else {})
    if use in (_Use.QUERY, _Use.KEY):
        return {"IQ3_XXS": "IQ2_S", "IQ3_XS": "IQ3_XXS"}
    if use in (_Use.GATE, _Use.UP):
        return {} if place.outer else {"IQ3_XS": "IQ3_XXS"}
    return {_Use.TABLE: _TABLES, _Use.OUTPUT: _OUTPUTS_OF_EIGHT if eight else _OUTPUTS}.get(use, {})


def _values(inventory: Inventory, preset: str, place: _Place) -> dict[str, str]:
    heads = count(inventory.config, "num_attention_heads") or 1
    shared = heads >= 4 * (count(inventory.config, "num_key_value_heads") or heads)
    if preset in _LOW:
        return {preset: "Q4_K"} if shared or inventory.experts >= 4 else _LOW
    raised = {"Q2_K": "Q3_K", "IQ3_M": "Q4_K", "Q3_K_M": "Q5_K" if place.rank < 2 else "Q4_K", "Q3_K_L": "Q5_K"}
    if shared:
        raised |= dict.fromkeys(("Q2_K", "Q2_K_S", "IQ3_XXS", "IQ3_XS", "IQ3_S"), "Q4_K")
        raised |= {"IQ4_XS": "Q5_K", "IQ4_NL": "Q5_K"}
    if place.favoured:
        raised |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
    if place.rank < 4:
        raised["Q4_K_S"] = "Q5_K"
    seventy_billion = shared and inventory.layers == 80
    return {preset: "Q5_K"} if seventy_billion and raised.get(preset, PRESETS[preset]) in ("Q3_K", "Q4_K") else raised


#: [processors, 2]: for one token of a prompt, and for one that is generated.
Times = NDArray[np.float64]

#: The presets that a size is compared with, unless one is named.
_LADDER = ("IQ1_S", "IQ2_XXS", "IQ2_M", "IQ3_XXS", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "BF16")
#: Types that Bitwright does not write, each with one that is run much alike.
_ALIKE = {"F32": "F16", "Q2_0": "TQ2_0"}


def weight_times(inventory: Inventory, weight: Weight, kind: str) -> Times:
    """A table that is only looked up costs nothing, and a prompt meets the head but once."""
    if not weight.quantizable:
        return no_time()
    head = inventory.graph.embedding if inventory.tied else inventory.graph.head
    uses = (0, weight.name == head) if weight.is_table or weight.name == head else (1, 1)
    met = weight.parameters * (inventory.top_k / inventory.experts if weight.stacked else 1)
    times: Times = _picoseconds(_ALIKE.get(kind, kind))[:, int(weight.stacked)] * uses * met
    return times


def preset_times(inventory: Inventory, preset: str | None, nbytes: int) -> Times:
    """Without a preset, in line between the two on either side of `nbytes`."""
    if preset:
        own = preset_types(inventory, preset).items()
        return sum((weight_times(inventory, inventory.weights[name], kind) for name, kind in own), no_time())
    sizes, names = zip(*sorted((preset_bytes(inventory, name), name) for name in _LADDER), strict=True)
    times = np.stack([preset_times(inventory, name, 0) for name in names], -1)
    return np.apply_along_axis(partial(np.interp, nbytes, sizes), -1, times)


def no_time() -> Times:
    return np.zeros_like(_picoseconds("F16")[:, 0])


@cache
def _picoseconds(kind: str) -> Times:
    """For a matrix and for a stack, on a second axis."""
    tables = tomllib.loads(files(__package__).joinpath("speeds.toml").read_text(encoding="utf-8"))
    return np.array([table[kind] for table in tables.values()])
