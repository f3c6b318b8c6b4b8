"""The `general` keys of a GGUF, which Ollama, LM Studio and the Hub show."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from gguf import GGUFValue, GGUFValueType, LlamaFileType, model_weight_count_rounded_notation

from bitwright.formats.gguf.presets import FLOATS, PRESETS, nearest_preset
from bitwright.formats.labels import Labels
from bitwright.model.inventory import Inventory
from bitwright.model.roles import TOWERS
from bitwright.store.side_files import GENERATION_CONFIG, side_settings

_HUB = "https://huggingface.co"
#: The gguf package lacks Q2_0.
_FILE_TYPES = {kind.name.partition("_")[2]: kind.value for kind in LlamaFileType} | {"Q2_0": 41}
_LICENCE_KEYS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
#: Each key of generation_config.json, and its name under `general.sampling`.
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["repetition_penalty"] = "penalty_repeat"


def sampling_of(folder: Path) -> dict[str, float]:
    """What the model's makers recommend. Only top_k is a whole number."""
    stated = side_settings(folder, GENERATION_CONFIG)
    return {
        name: int(value) if key == "top_k" else float(value)
        for key, name in _SAMPLING.items()
        if type(value := stated.get(key)) in (int, float) and value is not None and 0 <= value < 2**31
    }


def file_type(inventory: Inventory, preset: str | None, kinds: Counter[str], nbytes: int) -> int:
    """`kinds` has the parameters of each ggml type. A file that is nearly all of one type is named for that."""
    commonest, parameters = kinds.most_common(1)[0]
    if kinds.keys() <= set(FLOATS):
        return _FILE_TYPES[commonest]
    if not preset and PRESETS.get(commonest) == commonest and parameters >= 0.95 * kinds.total():
        return _FILE_TYPES[commonest]
    return _FILE_TYPES[preset or nearest_preset(inventory, nbytes)]


def general_keys(labels: Labels, inventory: Inventory, sampling: Mapping[str, float]) -> dict[str, GGUFValue]:
    values: dict[str, str | float | None] = {"type": "model", "name": labels.name, "size_label": _size_label(inventory)}
    for key, value in labels.terms.items():
        values[_LICENCE_KEYS[key]] = value if isinstance(value, str) else ",".join(value)
    if labels.base_model:
        owner, name = labels.base_model.split("/")
        base = {"name": name, "organization": owner, "repo_url": f"{_HUB}/{labels.base_model}"}
        values |= {f"base_model.0.{key}": value for key, value in base.items()}
    values |= {f"sampling.{name}": value for name, value in sampling.items()}
    keys = {
        f"general.{key}": GGUFValue(value, GGUFValueType.get_type(value))
        for key, value in values.items()
        if value not in (None, "")
    }
    return keys | ({"general.base_model.count": GGUFValue(1, GGUFValueType.UINT32)} if labels.base_model else {})


def _size_label(inventory: Inventory) -> str:
    """Such as 135M or, with the parameters that a token meets, 30B-A3.3B."""
    weights = [weight for weight in inventory.weights.values() if weight.role not in TOWERS]
    total = sum(weight.parameters for weight in weights)
    idle = sum(math.ceil(w.parameters * (1 - inventory.top_k / w.matrices)) for w in weights if w.stacked)
    return "-A".join(model_weight_count_rounded_notation(count) for count in dict.fromkeys((total, total - idle)))
