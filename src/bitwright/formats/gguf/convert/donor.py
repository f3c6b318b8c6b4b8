"""Decide what may be taken from a source that is a GGUF, and from the donor, which `--metadata-from` names.

The donor may be of another fine-tune than the source, and may hold its maker's private paths.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from bitwright.formats.gguf.container import Field, GgufModel
from bitwright.formats.gguf.positions import LONG_FACTORS
from bitwright.formats.gguf.read import decode
from bitwright.formats.rope import global_rope
from bitwright.store.locate import HUB_HOST
from bitwright.store.privacy import without_locations

#: Beside the architecture's own keys and the vocabulary, llama.cpp reads these. The rest describe the file's origin.
_READ_KEYS = ("xielu.", "prism.", "lilicorr.", "diffusion.")
_VOCABULARY_KEYS = ("tokenizer.ggml.", "tokenizer.chat_template", "tokenizer.rwkv.")
#: Keys with these prefixes are not copied as settings. They hold the vocabulary, or describe the source's file.
_NOT_LASTING = (
    *("tokenizer.", "split.", "quantize.", "bitwright.", "general.architecture", "general.alignment"),
    *("general.file_type", "general.quantization_version", "general.quantized_by", "general.tensor_extra."),
    *("general.uuid", "general.url", "general.repo_url"),
)
_LICENCE_KEYS = ("general.license", "general.license.name")
#: Settings that a fine-tune may change without changing a shape: the metadata's key, and the config's.
_TUNABLE = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_scale": "routed_scaling_factor",
    "final_logit_softcapping": "final_logit_softcapping",
}
#: The relative error of a cast to each float type.
_CAST_ERROR = {"BF16": 2**-7, "F16": 2**-10}
_FLOAT32_ERROR = 1e-5


def public_settings_of(donor: GgufModel) -> dict[str, Field]:
    """Return the donor's settings and licence, without its names, paths, hosts and notes."""
    prefixes = (f"{donor.architecture}.", *_READ_KEYS)
    return {
        key: field
        for key, field in donor.fields.items()
        if (key.startswith(prefixes) or key in _LICENCE_KEYS) and not _names_a_location(field.value)
    }


def lasting_settings(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Return a source's metadata, without its vocabulary, how it was stored, and any path or host but the Hub."""
    return {
        key: field
        for key, field in fields.items()
        if not key.startswith(_NOT_LASTING) and (HUB_HOST.match(str(field.value)) or not _names_a_location(field.value))
    }


def vocabulary_of(donor: GgufModel) -> dict[str, Field]:
    """Return the donor's tokens, their settings and its chat templates."""
    return {key: field for key, field in donor.fields.items() if key.startswith(_VOCABULARY_KEYS)}


def _names_a_location(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_names_a_location, value))
    return isinstance(value, str) and without_locations(value) != value


def other_settings(donor: GgufModel, config: Any) -> Iterator[str]:
    """Describe each setting that the donor states otherwise than Transformers' `config` of the source does."""
    text_config = config.get_text_config()
    rope = global_rope(config)
    expected: dict[str, Any] = {key: getattr(text_config, name, None) for key, name in _TUNABLE.items()}
    # The converter multiplies the base by a power of alpha, so with an alpha the bases cannot be compared.
    if "alpha" not in rope:
        expected["rope.freq_base"] = rope.get("rope_theta")
        yield from _other_scaling(donor, rope)
    if donor.get(".rope.scaling.type") in ("linear", "yarn"):
        expected["rope.scaling.factor"] = rope.get("factor")
    for key, in_source in expected.items():
        in_donor = donor.get(f".{key}")
        comparable = isinstance(in_source, int | float) and isinstance(in_donor, int | float)
        if comparable and not math.isclose(in_source, in_donor, rel_tol=1e-3):
            yield f"its {key} is {in_donor:g}, and the source's is {in_source:g}"


def _other_scaling(donor: GgufModel, rope: Mapping[str, Any]) -> Iterator[str]:
    kind = rope.get("rope_type")
    has_divisors = "rope_freqs.weight" in donor.tensors or LONG_FACTORS in donor.tensors
    scales = donor.get(".rope.scaling.type") in ("linear", "yarn") and donor.get(".rope.scaling.factor") != 1
    if kind in ("linear", "yarn", "llama3", "longrope") and rope.get("factor") != 1 and not (scales or has_divisors):
        yield f"it lacks the source's {kind} rotary scaling"
    if kind == "default" and scales:
        yield "it scales the rotary embedding, and the source does not"


def holds_values(donor: GgufModel, names: list[str], values: Tensor) -> bool:
    """Tell whether one of the donor's named tensors has these values, in any order and in a form that converters write.

    They add 1 to the norms of some families, and store a recurrent layer's A for its logarithm.
    """
    values = values.float().flatten()
    forms = [form.sort().values for form in (values, values + 1, -values.exp())]
    for name in names:
        stored = decode(donor, name).flatten().sort().values
        error = _CAST_ERROR.get(donor.tensors[name].kind, _FLOAT32_ERROR)
        if any(torch.allclose(stored, form, rtol=error, atol=1e-6) for form in forms):
            return True
    return False
