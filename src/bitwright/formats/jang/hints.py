"""What a JANG bundle tells a server about the model. Only what the source's own files support is stated."""

from pathlib import Path
from typing import Any

from bitwright.model.cache import cache_layers
from bitwright.model.inventory import Inventory
from bitwright.model.roles import Role
from bitwright.model.settings import count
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
    roles = {weight.role for weight in inventory.weights.values()}
    kinds = {layer.kind for layer in cache_layers(inventory)}
    generation, template = _object(folder / "generation_config.json"), _template(folder)
    sees, thinks = Role.VISION in roles, "<think>" in template
    capabilities = {
        "family": config["model_type"],
        "modality": "vision" if sees else "text",
        "has_vision": sees,
        "has_audio": Role.AUDIO in roles,
        "cache_type": "hybrid" if "recurrent" in kinds else "mla" if "latent" in kinds else "kv",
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
        "has_vision": sees,
        "has_ssm": "recurrent" in kinds,
        "has_moe": bool(inventory.experts),
        "num_hidden_layers": inventory.layers,
    }
    return {
        "architecture": architecture,
        "capabilities": {key: value for key, value in capabilities.items() if value is not None},
        "chat": {key: value for key, value in chat.items() if value},
    }


def _object(path: Path) -> dict[str, Any]:
    return parse_json_object(read_bytes(path), path.name) if path.exists() else {}


def _template(folder: Path) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    settings = _object(folder / "tokenizer_config.json") | _object(folder / "chat_template.json")
    return str(settings.get("chat_template") or "")
