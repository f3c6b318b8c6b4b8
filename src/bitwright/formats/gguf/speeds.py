"""The time that llama.cpp spends on a weight of each type."""

import tomllib
from functools import cache, partial
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from bitwright.formats.gguf.presets import preset_bytes, preset_types
from bitwright.model.inventory import Inventory
from bitwright.model.weight import Weight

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
