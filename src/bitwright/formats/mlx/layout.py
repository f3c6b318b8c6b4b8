"""MLX's layouts, there and back."""

import re
from collections.abc import Callable
from itertools import accumulate
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from bitwright.formats.entry import Entries, derived
from bitwright.formats.mlx.names import FUSED, mlx_name, usual_name
from bitwright.model.inventory import Inventory
from bitwright.model.settings import count
from bitwright.model.weight import Weight

_SHIFTED = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")
_DEPTHWISE = re.compile(r"conv(1d)?\.weight$")
#: The loaders that keep latent attention's kv_b_proj in one piece.
WHOLE_LATENT = ("deepseek_v2", "minicpm3")


def has_shifted_norms(model_type: str) -> bool:
    return model_type.startswith(("qwen3_5", "qwen3_next", "minicpmv4_", "minicpm_ocr"))


def is_shifted_norm(model_type: str, name: str) -> bool:
    return has_shifted_norms(model_type) and name.removesuffix(".weight").endswith(_SHIFTED)


def to_mlx(inventory: Inventory, weight: Weight, values: Tensor) -> dict[str, Tensor]:
    """The tensors that stand for one in float."""
    kind, name, shape = inventory.graph.model_type, mlx_name(inventory.graph, weight), weight.shape
    parent = name.removesuffix(".weight").rpartition(".")[0]
    if weight.part == "kv_b_proj" and kind not in WHOLE_LATENT:
        width, heads = count(inventory.config, "qk_nope_head_dim"), count(inventory.config, "num_attention_heads")
        halves = values.view(heads or 1, -1, values.shape[1])
        return {f"{parent}.embed_q.weight": halves[:, :width].mT, f"{parent}.unembed_out.weight": halves[:, width:]}
    if weight.part == "gate_up_proj_bias":
        return {f"{parent}.gate_proj.bias": values[..., ::2], f"{parent}.up_proj.bias": values[..., 1::2]}
    if weight.part == "down_proj_bias":
        return {f"{parent}.down_proj.bias": values}
    moves = _is_convolution(name, shape) and kind != "minimax_m3_vl"
    return {name: values.movedim(1, -1) if moves else values}


def from_mlx(entries: Entries, config: dict[str, Any], jang: bool) -> Entries:
    """Undo whichever of MLX's layouts the shapes and names show."""
    entries, model_type = dict(entries), config["model_type"]

    def join(name: str, parts: list[str], shape: tuple[int, ...], how: Callable[..., Tensor]) -> None:
        entries[name] = derived([entries.pop(part) for part in parts], shape, how)

    for whole, parts in FUSED.get(model_type, {}).items():
        for name in [name for name in entries if name.endswith(f".{whole}.weight") and "switch_mlp" not in name]:
            _split(entries, name, [name.replace(whole, part) for part in parts])
    moved = False
    for name, shape in [(name, entry.info.shape) for name, entry in entries.items()]:
        parent = name.rsplit(".", 2)[0]
        if len(shape) > 2 and _is_convolution(name, first := (shape[0], shape[-1], *shape[1:-1])):
            moved = moved or len(shape) == 3
            join(name, [name], first, lambda values: values.movedim(-1, 1))
        elif name.endswith(".embed_q.weight") and (other := f"{parent}.unembed_out.weight") in entries:
            size = shape[0] * (shape[2] + entries[other].info.shape[1]), shape[1]
            join(f"{parent}.kv_b_proj.weight", [name, other], size, lambda k, v: torch.cat([k.mT, v], 1).flatten(0, 1))
        elif name.endswith(".experts.gate_proj.bias") and (other := f"{parent}.up_proj.bias") in entries:
            size = shape[0], 2 * shape[1]
            join(f"{parent}.gate_up_proj_bias", [name, other], size, lambda *both: torch.stack(both, -1).flatten(1))
        elif name.endswith(".experts.down_proj.bias"):
            entries[f"{parent}.down_proj_bias"] = entries.pop(name)
        elif name.endswith(".wo_a.weight") and len(shape) == 3:
            join(name, [name], (shape[0] * shape[1], shape[2]), lambda values: values.flatten(0, 1))
        elif model_type == "granitemoehybrid" and name.endswith(".mlp.gate_proj.weight"):
            both = [name, f"{parent}.up_proj.weight"]
            join(f"{parent}.gate_up_proj.weight", both, (2 * shape[0], shape[1]), lambda *both: torch.cat(both))
    # mlx-lm takes the convolutions' layout as the sign that norms hold γ. JANG goes by its own stamp.
    if config.get("jang_norms_pre_shifted") and "text_config" not in config if jang else moved:
        for name in [name for name in entries if is_shifted_norm(model_type, name)]:
            join(name, [name], entries[name].info.shape, lambda values: values.float() - 1)
    return {usual_name(model_type, name): entry for name, entry in entries.items()}


def _split(entries: Entries, name: str, parts: list[str]) -> None:
    """The first factor of a low-rank pair is as high as the second is wide. The other parts share what is left."""
    whole, seconds = entries.pop(name), [entries.get(part.replace("_a_proj.", "_b_proj.")) for part in parts]
    known = [second.info.shape[1] if second else 0 for second in seconds]
    heights = [rows or (whole.info.shape[0] - sum(known)) // known.count(0) for rows in known]
    for part, rows, end in zip(parts, heights, accumulate(heights), strict=True):
        entries[part] = derived([whole], (rows, *whole.info.shape[1:]), itemgetter(slice(end - rows, end)))


def _is_convolution(name: str, shape: tuple[int, ...]) -> bool:
    """Whether it is a kernel in PyTorch's order: depthwise along a sequence, or square over an image."""
    if len(shape) == 3:
        return shape[1] == 1 != shape[2] and bool(_DEPTHWISE.search(name))
    return len(shape) > 3 and name.endswith(".weight") and shape[-1] == shape[-2] != shape[1]
