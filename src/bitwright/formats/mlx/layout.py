"""MLX's names and layouts, there and back."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bitwright.formats.entry import Entries, derived
from bitwright.model.inventory import Inventory
from bitwright.model.roles import Role, role_of
from bitwright.model.settings import count
from bitwright.model.weight import NUMBERED, Weight

_SHIFTED = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")
_LFM2_MLP = {numbered: named for named, numbered in NUMBERED.items()}


_LANGUAGE = {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
_PREFIXES = {
    "gemma3": _LANGUAGE
    | {"model.vision_tower.": "vision_tower.vision_model.", "model.multi_modal_projector.": "multi_modal_projector."},
    "idefics3": {"lm_head.": "language_model.lm_head.", "model.text_model.": "language_model.", "model.": ""},
    **dict.fromkeys(("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _LANGUAGE | {"model.visual.": "vision_tower."}),
    **dict.fromkeys(
        ("qwen3_5_text", "qwen3_5_moe_text"), {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
    ),
}


def has_shifted_norms(model_type: str) -> bool:
    return model_type.startswith("qwen3_5")


def is_shifted_norm(model_type: str, name: str) -> bool:
    return has_shifted_norms(model_type) and name.removesuffix(".weight").endswith(_SHIFTED)


def mlx_prefixed(model_type: str, name: str) -> str:
    starts = _PREFIXES.get(model_type, {})
    return next((new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old)), name)


def mlx_name(model_type: str, name: str) -> str:
    if model_type == "lfm2_moe":
        name = re.sub(r"(?<=\.)w[123](?=\.)", lambda found: _LFM2_MLP[found[0]], name)
    return mlx_prefixed(model_type, name if model_type == "gpt_oss" else name.replace(".experts.", ".switch_mlp."))


def to_mlx(inventory: Inventory, weight: Weight, values: Tensor) -> dict[str, Tensor]:
    """The tensors that stand for one in float."""
    name = mlx_name(inventory.graph.model_type, weight.name)
    parent = name.removesuffix(".weight").rpartition(".")[0]
    if weight.part == "kv_b_proj":
        width, heads = count(inventory.config, "qk_nope_head_dim"), count(inventory.config, "num_attention_heads")
        halves = values.view(heads or 1, -1, values.shape[1])
        return {f"{parent}.embed_q.weight": halves[:, :width].mT, f"{parent}.unembed_out.weight": halves[:, width:]}
    if weight.part == "gate_up_proj_bias":
        return {f"{parent}.gate_proj.bias": values[..., ::2], f"{parent}.up_proj.bias": values[..., 1::2]}
    if weight.part == "down_proj_bias":
        return {f"{parent}.down_proj.bias": values}
    return {name: values.movedim(1, -1) if _is_convolution(weight.name, weight.shape) else values}


def from_mlx(entries: Entries, config: dict[str, Any], jang: bool) -> Entries:
    """Undo whichever of MLX's layouts the shapes and names show. The inventory undoes prefixes and `switch_mlp`."""
    entries, model_type = dict(entries), config["model_type"]

    def join(name: str, parts: list[str], shape: tuple[int, ...], how: Callable[..., Tensor]) -> None:
        entries[name] = derived([entries.pop(part) for part in parts], shape, how)

    moved = False
    for name, shape in [(name, entry.info.shape) for name, entry in entries.items()]:
        parent = name.rsplit(".", 2)[0]
        if _is_convolution(name, shape) and shape[-1] == (channels := 1 if len(shape) == 3 else 3) != shape[1]:
            moved = moved or channels == 1
            join(name, [name], (shape[0], shape[-1], *shape[1:-1]), lambda values: values.movedim(-1, 1))
        elif name.endswith(".embed_q.weight") and (other := f"{parent}.unembed_out.weight") in entries:
            whole = shape[0] * (shape[2] + entries[other].info.shape[1]), shape[1]
            join(f"{parent}.kv_b_proj.weight", [name, other], whole, lambda k, v: torch.cat([k.mT, v], 1).flatten(0, 1))
        elif name.endswith(".experts.gate_proj.bias") and (other := f"{parent}.up_proj.bias") in entries:
            whole = shape[0], 2 * shape[1]
            join(f"{parent}.gate_up_proj_bias", [name, other], whole, lambda *both: torch.stack(both, -1).flatten(1))
        elif name.endswith(".experts.down_proj.bias"):
            entries[f"{parent}.down_proj_bias"] = entries.pop(name)
        elif model_type == "lfm2_moe" and parent.endswith(".feed_forward"):
            for usual, mlx in _LFM2_MLP.items():
                if name == f"{parent}.{mlx}.weight":
                    entries[f"{parent}.{usual}.weight"] = entries.pop(name)
    # mlx-lm takes the convolutions' layout as the sign that norms hold γ. JANG goes by its own stamp.
    if config.get("jang_norms_pre_shifted") and "text_config" not in config if jang else moved:
        for name in [name for name in entries if is_shifted_norm(model_type, name)]:
            join(name, [name], entries[name].info.shape, lambda values: values.float() - 1)
    return entries


def _is_convolution(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 3 if "patch_embed" in name else len(shape) == 3 and role_of(name) is Role.CONVOLUTION
