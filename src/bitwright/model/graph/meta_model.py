"""Build a Transformers model without its weights: the meta model.

Numbers that no model could have are refused first. Transformers checks most settings' types, but few of their values.
It would loop over a billion layers, allocate a rotary table for a head of a billion channels, or run with a negative
epsilon and give NaN.
"""

import copy
import json
import math
import re
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)
from transformers.models.auto import modeling_auto

from bitwright.backend.device import CPU
from bitwright.errors import BitwrightError
from bitwright.model.graph.reference_code import drop_kernel_settings, use_reference_functions
from bitwright.model.graph.settings import EXPERT_COUNT, MTP_COUNT, TOP_K
from bitwright.store.readout import Readout, readout_of

LAYER_COUNT = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

_POSITIONS = ("max_position_embeddings", "original_max_position_embeddings")
#: The least and the most of each size. The limits are several times those of the largest models.
_RANGES = {
    **dict.fromkeys((*LAYER_COUNT, "depth", *MTP_COUNT, "first_k_dense_replace", "num_dense_layers"), (0, 1 << 10)),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), (0, 1 << 12)),
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), (0, 1 << 14)),
    **dict.fromkeys((*EXPERT_COUNT, *TOP_K, "n_shared_experts"), (-1, 1 << 20)),  # some dense models state -1
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), (-1, 1 << 20)),
    **dict.fromkeys(_POSITIONS, (1, 1 << 32)),
    "hidden_size": (1, 1 << 18),
    "vocab_size": (1, 1 << 24),
}
#: Each family has its own names for the widths of its layers.
_WIDTH = re.compile(r"(_dim|_rank|_heads|_groups|_kernel|_d_state|(hidden|intermediate|state|head|kernel)_size)$")
_WIDEST = 1 << 20
_POSITIVE = ("rope_theta", "factor", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")
#: The parts of a config whose settings are checked as well.
_PARTS = ("text_config", "rope_parameters", "rope_scaling", "full_attention", "sliding_attention")
_TOWERS = ("vision_config", "audio_config")


def check_sizes(settings: dict[str, Any], path: str = "") -> None:
    """Refuse a config with a size or a constant that is out of all range. `path` leads to a nested config."""
    for key, value in settings.items():
        if isinstance(value, dict) and key in (*_PARTS, *_TOWERS):
            check_sizes(value, f"{path}{key}.")
        elif wanted := _wanted(key, value, in_tower=path.startswith(_TOWERS)):
            raise BitwrightError(
                f"config.json sets {path}{key} to {repr(value)[:40]}, where {wanted} belongs. "
                "Restore the original file."
            )


def _wanted(key: str, value: Any, *, in_tower: bool) -> str | None:
    """Return what should stand in place of a setting's value, or None if the value may be right."""
    if key == "architectures" and value is not None:
        names = value if type(value) is list else [value]
        return None if all(isinstance(name, str) for name in names) else "a name"
    if value is None or isinstance(value, list | dict):  # This asks for a default, or gives a value for each layer.
        return None
    if key in _RANGES:
        least, most = _RANGES[key]
        if in_tower:
            least = -1
        elif key == "num_hidden_layers":
            least = 1
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        return None if is_whole and least <= value <= most else f"a whole number from {max(least, 1)} to {most:,}"
    is_number = type(value) in (int, float)
    if is_number and _WIDTH.search(key) and value > _WIDEST:
        return f"a whole number up to {_WIDEST:,}"
    if is_number and key == "partial_rotary_factor" and not 0 <= value <= 1:
        return "a fraction"
    if key in _POSITIVE and not in_tower:
        is_positive = is_number and value < 1e30 and (value >= 0 if "eps" in key else value > 0)
        return None if is_positive else "a positive number"
    return "a number" if type(value) is float and math.isnan(value) else None


Config = dict[str, Any]

#: The model types that Transformers builds as causal language models, and as image-text models.
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
#: What a model's own code raises on a config that it cannot build or run.
MODEL_ERRORS = (
    StrictDataclassError,
    ValueError,
    TypeError,
    LookupError,
    AssertionError,
    ArithmeticError,
    AttributeError,
    RuntimeError,
    ImportError,
)

_NOT_ARCHITECTURE = ("quantization", "quantization_config", "compression_config", "auto_map", "dtype", "torch_dtype")
_ALIASES = {"prism_hadamard_qwen35": "qwen3_5", "kimi_k2": "deepseek_v3"}


def unsupported(model_type: str, reason: str) -> BitwrightError:
    """Return the error that refuses a type of model."""
    return BitwrightError(
        f"This model of type {model_type!r} cannot be run or quantized: {reason}. "
        "Name a decoder that Transformers runs; docs/formats.md has the rule and its exceptions."
    )


def first_line(error: Exception) -> str:
    """Return the start of an error's message, on one line, to be quoted within a sentence."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def architecture_of(config: Config) -> Config:
    """Return the settings that decide what a model computes, under the type that Transformers knows."""
    settings = {key: value for key, value in copy.deepcopy(config).items() if key not in _NOT_ARCHITECTURE}
    model_type = _ALIASES.get(str(config.get("model_type")), str(config.get("model_type")))
    if not config.keys() & {"text_config", "vision_config"} and f"{model_type}_text" in CAUSAL:
        model_type += "_text"
    if model_type not in CONFIG_MAPPING:
        raise BitwrightError(
            f"This model of type {model_type!r} cannot be run: Transformers does not know it, and code from a "
            "checkpoint is never run. Upgrade transformers."
        )
    if model_type not in CAUSAL and model_type not in IMAGE_TEXT and not readout_of(config):
        raise unsupported(model_type, "it is neither a causal language model nor an image-text model")
    check_sizes(settings)
    for place in (settings, settings.get("text_config")):
        if isinstance(place, dict) and place.get("rope_parameters"):
            place.pop("rope_scaling", None)  # It says the same again, for older readers.
    return settings | {"model_type": model_type}


def architecture_json(config: Config) -> str:
    """Return `architecture_of` as a string, which can be the key of a cache."""
    return json.dumps(architecture_of(config), sort_keys=True)


def resolve_config(config: Config) -> Any:
    """Return Transformers' own config, with every default filled in."""
    settings = architecture_of(config)
    kind = CONFIG_MAPPING[settings["model_type"]]
    try:
        return AutoConfig.for_model(**kind._decode_special_floats(settings))
    except MODEL_ERRORS as error:
        raise _rejected(error) from error


def build_meta_model(config: Config, device: torch.device = CPU) -> Any:
    """Return the model with a `meta_tensor` for all that a checkpoint stores. Tied ones are one object."""
    resolved = resolve_config(config)
    if resolved.is_encoder_decoder:
        raise unsupported(resolved.model_type, "it has an encoder as well as a decoder")
    readout = readout_of(config)
    builder = _builder(architecture_of(config)["model_type"], readout)
    drop_kernel_settings(resolved)
    try:
        with torch.device("meta"):
            model = builder.from_config(resolved, dtype=torch.float32, experts_implementation="eager")
        _compute_buffers(model, model, device)
    except MODEL_ERRORS as error:
        raise _rejected(error) from error
    use_reference_functions(model)
    if readout:
        _end_at_readout(model, readout)
    stand_ins: dict[int, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        set_tensor(model, name, stand_ins.setdefault(id(tensor), meta_tensor(tensor.shape, tensor.dtype, device)))
    return model.eval()


def _builder(model_type: str, readout: Readout | None) -> Any:
    if readout and not readout.answers:
        return AutoModel if readout.pooling else AutoModelForSequenceClassification
    return AutoModelForImageTextToText if model_type in IMAGE_TEXT else AutoModelForCausalLM


def _end_at_readout(model: Any, readout: Readout) -> None:
    """Stop a model from running what its readout does not need. The parameters stay, since a checkpoint has them."""
    if readout.answers:
        model.forward = model.base_model.forward
    elif readout.pooling and getattr(model, "pooler", None):
        model.pooler.forward = lambda _: None
    elif not readout.pooling and getattr(model.config, "pad_token_id", 0) is None:
        model.config.pad_token_id = -1  # Without one, a decoder's scoring head refuses to take several examples.


def result_of(output: Any) -> Tensor:
    """Return what a model's forward pass ends in: its logits, or else its last hidden states."""
    result: Tensor = output.logits if "logits" in output else output.last_hidden_state
    return result


def meta_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """Return a parameter that repeats one value, and so takes no memory.

    In float the value is NaN, so that a weight cannot be used unloaded and unnoticed.
    """
    value = torch.full((), torch.nan if dtype.is_floating_point else 1, dtype=dtype, device=device)
    return nn.Parameter(value.expand(shape), requires_grad=False)


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Make a tensor the model's parameter of this name, without a copy."""
    owner, _, leaf = name.rpartition(".")
    parameter = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
    setattr(model.get_submodule(owner), leaf, parameter)


def find_blocks(model: Any, embedding: str) -> str:
    """Return the name of the list of decoder blocks. A tower has such a list too, but farther from the embedding."""
    lists = {
        name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and len(module)
    }
    layers = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    parents = [embedding[: index + 1] for index, letter in enumerate(embedding) if letter == "."]

    def rank(name: str) -> tuple[int, bool, int]:
        shared_parents = sum(name.startswith(parent) for parent in parents)
        size = sum(parameter.numel() for parameter in lists[name].parameters())
        return shared_parents, len(lists[name]) == layers, size

    outermost = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
    if not outermost:
        raise unsupported(model.config.model_type, "it has no list of blocks")
    return str(max(outermost, key=rank))


def _rejected(error: Exception) -> BitwrightError:
    return BitwrightError(f"Transformers rejects config.json: {first_line(error)}. Restore the original file.")


def _compute_buffers(module: Any, owner: Any, device: torch.device) -> None:
    """Fill in rotary tables and the like, which are never stored. Each tower's own class knows how."""
    owner = module if hasattr(module, "_init_weights") else owner
    if module._non_persistent_buffers_set:
        for name in module._non_persistent_buffers_set:
            if module._buffers.get(name) is not None:
                module._buffers[name] = torch.zeros_like(module._buffers[name], device=device)
        owner._init_weights(module)
    for child in module.children():
        _compute_buffers(child, owner, device)
