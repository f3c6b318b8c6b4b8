"""The hints in jang_config.json from which vMLX sets up a chat server. Loading the model needs none of them."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from bitwright.model.graph.cache import cache_layers
from bitwright.model.graph.roles import Role
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory
from bitwright.textfiles import parse_json_object, read_bytes, read_text

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty")
# A parser, by what it looks for in the chat template. The first that is found wins.
_TOOL_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm47",
    "<|tool_call_start|>": "lfm2",
    "<tool_call>": "qwen",
}


def serving_hints(inventory: Inventory, config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the `architecture`, `capabilities` and `chat` keys, from the model and the side files in `folder`."""
    roles = {weight.role for weight in inventory.weights.values()}
    kinds = {layer.kind for layer in cache_layers(inventory)}
    generation = _object(folder / "generation_config.json")
    template = _template(folder)
    has_vision = Role.VISION in roles
    thinks = "<think>" in template
    capabilities = {
        "family": config["model_type"],
        "modality": "vision" if has_vision else "text",
        "has_vision": has_vision,
        "has_audio": Role.AUDIO in roles,
        "cache_type": _cache_type(kinds),
        "supports_tools": "tools" in template,
        "supports_thinking": thinks,
        "tool_parser": next((parser for mark, parser in _TOOL_PARSERS.items() if mark in template), None),
        "reasoning_parser": "qwen3" if thinks and config["model_type"].startswith("qwen") else None,
    }
    stop = generation.get("eos_token_id", config.get("eos_token_id"))
    context = count(config, "max_position_embeddings")
    chat = {
        "sampling_defaults": {key: generation[key] for key in _SAMPLING if generation.get(key) is not None},
        "stop_token_ids": [stop] if isinstance(stop, int) else stop,
        "context_length": context and {"native": context},
    }
    architecture = {
        "type": config["model_type"],
        "has_vision": has_vision,
        "has_ssm": "recurrent" in kinds,
        "has_moe": bool(inventory.experts),
        "num_hidden_layers": inventory.layers,
    }
    return {
        "architecture": architecture,
        "capabilities": {key: value for key, value in capabilities.items() if value is not None},
        "chat": {key: value for key, value in chat.items() if value},
    }


def _cache_type(layer_kinds: Collection[str]) -> str:
    if "recurrent" in layer_kinds:
        return "hybrid"
    return "mla" if "latent" in layer_kinds else "kv"


def _object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, which is empty if the file is missing."""
    return parse_json_object(read_bytes(path), path.name) if path.exists() else {}


def _template(folder: Path) -> str:
    """Return the text of the chat template, from whichever file has it."""
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    settings = _object(folder / "tokenizer_config.json") | _object(folder / "chat_template.json")
    return str(settings.get("chat_template") or "")
