"""The `general.*` keys of a GGUF tell people what it is: its name, size, licence, base model, type and sampling."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from gguf import GGUFValue, GGUFValueType, LlamaFileType, model_weight_count_rounded_notation

from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.origin import LICENCE_KEYS, SAMPLING_KEYS
from bitwright.formats.gguf.preset_names import FLOATS, PRESETS
from bitwright.formats.gguf.presets import nearest_preset
from bitwright.formats.labels import QUANTIZED, Labels
from bitwright.model.graph.roles import TOWERS
from bitwright.model.weights.inventory import Inventory
from bitwright.store.side_files import GENERATION_CONFIG, side_settings

_HUB = "https://huggingface.co"
#: The number of each preset in `general.file_type`. The gguf package lacks Q2_0.
_FILE_TYPES = {kind.name.partition("_")[2]: kind.value for kind in LlamaFileType} | {"Q2_0": 41}
#: A file that has this share of its parameters in one type is named for that type.
_NEARLY_ALL = 0.95


def general_keys(labels: Labels, inventory: Inventory, sampling: Mapping[str, float]) -> dict[str, GGUFValue]:
    """Return the metadata for a model's name, size, licence, base model and recommended sampling."""
    values: dict[str, str | float | None] = {"type": "model", "name": labels.name, "size_label": _size_label(inventory)}
    for key, value in labels.terms.items():
        values[LICENCE_KEYS[key]] = value if isinstance(value, str) else ",".join(value)
    for index, base in enumerate(labels.lineage.models):
        owner, name = base.split("/")
        values[f"base_model.{index}.name"] = name
        values[f"base_model.{index}.organization"] = owner
        values[f"base_model.{index}.repo_url"] = f"{_HUB}/{base}"
    if labels.lineage.models and labels.lineage.relation != QUANTIZED:
        values["finetune"] = labels.name
    values |= {f"sampling.{name}": value for name, value in sampling.items()}
    keys = {
        f"general.{key}": GGUFValue(value, GGUFValueType.get_type(value))
        for key, value in values.items()
        if value not in (None, "")
    }
    if labels.lineage.models:
        keys["general.base_model.count"] = GGUFValue(len(labels.lineage.models), GGUFValueType.UINT32)
    return keys


def preset_of(model: GgufModel) -> str | None:
    """Return the preset that a file's `general.file_type` names."""
    return next((name for name, number in _FILE_TYPES.items() if number == model.get("general.file_type")), None)


def sampling_of(folder: Path) -> dict[str, float]:
    """Return the sampling settings that the model's makers recommend, under llama.cpp's names."""
    stated = side_settings(folder, GENERATION_CONFIG)
    sampling: dict[str, float] = {}
    for key, name in SAMPLING_KEYS.items():
        value = stated.get(key)
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**31:
            sampling[name] = int(value) if key == "top_k" else float(value)
    return sampling


def file_type(inventory: Inventory, preset: str | None, parameters_by_type: Counter[str], nbytes: int) -> int:
    """Return the number for `general.file_type`, by which runtimes and the Hub name a file's quantization.

    That is the preset that was asked for, or else the type that nearly all of the file has, or else the preset whose
    size is nearest. A file in float is always named for its commonest type.
    """
    commonest, parameters = parameters_by_type.most_common(1)[0]
    if parameters_by_type.keys() <= set(FLOATS):
        return _FILE_TYPES[commonest]
    if preset:
        return _FILE_TYPES[preset]
    if PRESETS.get(commonest) == commonest and parameters >= _NEARLY_ALL * parameters_by_type.total():
        return _FILE_TYPES[commonest]
    return _FILE_TYPES[nearest_preset(inventory, nbytes)]


def _size_label(inventory: Inventory) -> str:
    """Return a label such as 135M or, with the active parameters of a mixture of experts, 30B-A3.3B."""
    weights = [weight for weight in inventory.weights.values() if weight.role not in TOWERS]
    total = sum(weight.parameters for weight in weights)
    stacks = [weight for weight in weights if weight.stacked]
    idle = sum(math.ceil(stack.parameters * (1 - inventory.top_k / stack.matrices)) for stack in stacks)
    label: str = model_weight_count_rounded_notation(total)
    if idle:
        label += f"-A{model_weight_count_rounded_notation(total - idle)}"
    return label
