"""MLX's names and layouts, there and back."""

import re
from collections.abc import Callable, Iterable
from itertools import accumulate
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from bitwright.formats.read.lazy import LazyTensors, derived
from bitwright.model.graph.settings import count
from bitwright.model.graph.trace import Graph
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import NUMBERED, Weight

#: The families whose checkpoints store γ − 1 for these norms, where MLX stores γ.
_SHIFTING = ("qwen3_5", "qwen3_next", "minicpmv4_", "minicpm_ocr")
_SHIFTED = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")
#: The loaders that keep latent attention's kv_b_proj in one piece.
WHOLE_LATENT = ("deepseek_v2", "minicpm3")
#: The families whose tower is `vision_tower.vision_model` in MLX.
_NESTED_TOWERS = ("aya_", "cohere2", "gemma3", "llava", "minimax_m3", "mistral", "paligemma")
_CONVOLUTIONS = {f"{x}_conv1d": f"{x}_conv.conv" for x in "qkv"}
#: For each type, the parts of a name that MLX spells otherwise, replaced in order. Transformers' rules read these back.
_SYNONYMS = {
    **{kind: {"switch_mlp": "experts"} for kind in ("afmoe", "dots1", "gpt_oss", "llama4")},
    **{f"gemma4{kind}": {"switch_mlp": "experts.switch_glu"} for kind in ("", "_text", "_unified")},
    **{kind: {"language_model.model": "language_model"} for kind in ("idefics2", "idefics3", "smolvlm")},
    "bailing_hybrid": {"embed_tokens": "word_embeddings"},
    "deepseek_v4": {"attn.norm": "attn.kv_norm"},
    "ergo": {"switch_mlp": "experts", "attention.wqkv": "self_attn.qkv_proj", "attention.wo": "self_attn.o_proj"}
    | {f"feed_forward.{x}": f"mlp.{x}_proj" for x in ("up", "down")},
    "exaone": {"model": "transformer", "layers": "h", "embed_tokens": "wte", "norm": "ln_f"},
    "hy_v4": {f"hc_pre.hc_{x}_layer": f"hc_{x}_layer.hc_pre" for x in ("attn", "mlp")}
    | {f"{x}.linear_gate": f"{x}.gate_proj" for x in ("mlp", "shared_experts")}
    | {f"hc_head.hc_{x}": f"hc_head.hc_head_{x}" for x in ("fn", "base", "scale")},
    "kimi_linear": {"block_sparse_moe": "mlp"},
    "mllama": {"vision_model": "vision_tower"},
    "nemotron_h": {"model": "backbone"},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
}
#: More such parts, which Transformers does not know, so that `from_mlx` must undo them.
_MLX_ONLY = {
    "deepseek_v4": {f"hc_head.hc_{x}": f"hc_head.{x}" for x in ("fn", "base", "scale")}
    | {f"shared_experts.{w}": f"shared_experts.{named}" for named, w in NUMBERED.items()},
    "glm5_next": _CONVOLUTIONS,
    "gpt_neox": {"lm_head": "model.embed_out", "gpt_neox": "model", "layers": "h"},
    "granitemoehybrid": {"shared_mlp.input_linear": "mlp.gate_up_proj", "shared_mlp.output_linear": "mlp.down_proj"},
    "kimi_k25": {f"vision_tower.encoder.{x}": f"vision_tower.{x}" for x in ("blocks", "final_layernorm")}
    | {x: f"attn.{x}" for x in ("wqkv", "wo")},
    "kimi_linear": _CONVOLUTIONS | {"mlp.gate.e_score_correction_bias": "mlp.e_score_correction_bias"},
    "laguna": {"mlp.gate.weight": "mlp.gate.proj.weight"},
    "lfm2_moe": {f"feed_forward.{w}": f"feed_forward.{named}" for named, w in NUMBERED.items()},
    "mistral_large4": {part: f"feed_forward.{part}" for part in ("gate", "shared_experts")}
    | {f"switch_mlp.{named}": f"feed_forward.experts.{w}" for named, w in NUMBERED.items()},
    "nemotron_h": {"switch_mlp.up_proj": "switch_mlp.fc1", "switch_mlp.down_proj": "switch_mlp.fc2"},
    "qwen4_exp": {"ngram_embedding.shard_": "ngram_embedding.shards."},
}
#: The modules that a loader joins by rows.
_FUSED: dict[str, dict[str, tuple[str, ...]]] = {
    "glm5_next": {
        **{f"{x}.gate_up_proj": (f"{x}.gate_proj", f"{x}.up_proj") for x in ("mlp", "shared_experts")},
        **{f"self_attn.qkv_{x}": tuple(f"self_attn.{y}_{x}" for y in "qkv") for x in ("proj", "conv.conv")},
        "fbg_a_proj": ("f_a_proj", "b_proj", "g_a_proj"),
        "qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    },
    "hy_v4": {"switch_mlp.gate_up_proj": ("switch_mlp.gate_proj", "switch_mlp.up_proj")},
}


def mlx_prefixed(graph: Graph, weight: Weight) -> str:
    """Return a weight's name under MLX's prefixes: the language model is `language_model`, with towers beside it."""
    kind = graph.model_type
    name = weight.name
    if not re.search("(language|text)_model", graph.prefix) and not kind.startswith("qwen3_5"):
        return name
    if name.startswith(f"{graph.prefix}."):
        return "language_model.model" + name.removeprefix(graph.prefix)
    if name.startswith(graph.head.removesuffix("weight")):
        return "language_model.lm_head." + name.rpartition(".")[2]
    if kind != "mistral_large4":
        name = weight.published or name
    name = name.removeprefix("model.")
    tower = "vision_tower.vision_model." if kind.startswith(_NESTED_TOWERS) else "vision_tower."
    return re.sub(r"^(visual|vision_tower)\.(vision_model\.)?", tower, name)


def mlx_name(graph: Graph, weight: Weight) -> str:
    """Return the name under which MLX stores a weight."""
    kind = graph.model_type
    name = mlx_prefixed(graph, weight)
    if weight.stacked:
        name = name.replace(".experts.", ".switch_mlp.")
    if kind == "bailing_hybrid" and f"{graph.blocks}.{weight.layer}.self_attn.kv_b_proj.weight" not in graph.shapes:
        name = name.replace("attention.dense", "attention.o_proj")
    mlx_only = {} if kind == "granitemoehybrid" and graph.experts else _MLX_ONLY.get(kind, {})
    return _replaced(name, [*_SYNONYMS.get(kind, {}).items(), *mlx_only.items()])


def loaded_as(model_type: str, module: str) -> str:
    """Return a module's name after the loader has fused it with others. Most modules keep their name."""
    return _replaced(module, [(part, whole) for whole, parts in _FUSED.get(model_type, {}).items() for part in parts])


def _replaced(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    """Replace each old part of a dotted name by the new one, in order, but never within a longer word."""
    for old, new in pairs:
        name = re.sub(rf"(?<![^.]){re.escape(old)}(?![A-Za-z_])", new, name)
    return name


def is_shifted_norm(model_type: str, name: str) -> bool:
    """Say whether a tensor is a zero-centred norm, to which MLX's checkpoints have 1 added."""
    return model_type.startswith(_SHIFTING) and name.removesuffix(".weight").endswith(_SHIFTED)


def to_mlx(inventory: Inventory, weight: Weight, values: Tensor) -> dict[str, Tensor]:
    """Return the tensors that stand for a float weight in MLX. They are views of `values`."""
    kind = inventory.graph.model_type
    name = mlx_name(inventory.graph, weight)
    parent = name.removesuffix(".weight").rpartition(".")[0]
    if weight.part == "kv_b_proj" and kind not in WHOLE_LATENT:
        width = count(inventory.config, "qk_nope_head_dim")
        heads = count(inventory.config, "num_attention_heads")
        halves = values.view(heads or 1, -1, values.shape[1])
        return {f"{parent}.embed_q.weight": halves[:, :width].mT, f"{parent}.unembed_out.weight": halves[:, width:]}
    if weight.part == "gate_up_proj_bias":
        return {f"{parent}.gate_proj.bias": values[..., ::2], f"{parent}.up_proj.bias": values[..., 1::2]}
    if weight.part == "down_proj_bias":
        return {f"{parent}.down_proj.bias": values}
    if _is_convolution(name, weight.shape) and kind != "minimax_m3_vl":
        return {name: values.movedim(1, -1)}  # MLX has the input channels last.
    return {name: values}


def config_from_mlx(config: dict[str, Any], stored_names: Iterable[str]) -> dict[str, Any]:
    """Return the config under which Transformers computes what MLX does with a checkpoint's own.

    MLX counts the query in MiMo's `sliding_window_size`, and Transformers adds one for it.
    """
    is_mimo = config.get("model_type") == "mimo_v2_flash" and config.get("sliding_window_size")
    if not (is_mimo and any(".switch_mlp." in name for name in stored_names)):
        return config
    others = {key: value for key, value in config.items() if key != "sliding_window_size"}
    return others | {"sliding_window": config["sliding_window_size"]}


def from_mlx(entries: LazyTensors, config: dict[str, Any], jang: bool) -> LazyTensors:
    """Undo whichever of MLX's layouts the shapes and names show. The inventory undoes prefixes and `switch_mlp`."""
    entries = dict(entries)
    model_type = config["model_type"]
    for whole, parts in _FUSED.get(model_type, {}).items():
        for name in [name for name in entries if name.endswith(f".{whole}.weight") and "switch_mlp" not in name]:
            _split(entries, name, [name.replace(whole, part) for part in parts])

    has_mlx_conv1d = False
    for name, shape in [(name, entry.info.shape) for name, entry in entries.items()]:
        torch_shape = (shape[0], shape[-1], *shape[1:-1]) if len(shape) > 2 else None
        if torch_shape and _is_convolution(name, torch_shape):
            has_mlx_conv1d |= len(shape) == 3
            _join(entries, name, [name], torch_shape, lambda values: values.movedim(-1, 1))
        else:
            _undo_layout(entries, name, shape, model_type)

    # mlx-lm takes the convolutions' layout as the sign that norms hold γ. JANG goes by its own stamp.
    is_stamped = config.get("jang_norms_pre_shifted") and "text_config" not in config
    norms_are_shifted = is_stamped if jang else has_mlx_conv1d
    if norms_are_shifted:
        for name in [name for name in entries if is_shifted_norm(model_type, name)]:
            _join(entries, name, [name], entries[name].info.shape, lambda values: values.float() - 1)
    renames = [(new, old) for old, new in _MLX_ONLY.get(model_type, {}).items()]
    return {_replaced(name, renames): entry for name, entry in entries.items()}


def _undo_layout(entries: LazyTensors, name: str, shape: tuple[int, ...], model_type: str) -> None:
    """Restore the tensor that `name` is a part of, if MLX splits or reshapes that one."""
    parent = name.rsplit(".", 2)[0]
    value_half = f"{parent}.unembed_out.weight"
    up_bias = f"{parent}.up_proj.bias"
    if name.endswith(".embed_q.weight") and value_half in entries:
        rows = shape[0] * (shape[2] + entries[value_half].info.shape[1])
        _join(
            entries,
            f"{parent}.kv_b_proj.weight",
            [name, value_half],
            (rows, shape[1]),
            lambda keys, values: torch.cat([keys.mT, values], 1).flatten(0, 1),
        )
    elif name.endswith(".experts.gate_proj.bias") and up_bias in entries:
        joined = (shape[0], 2 * shape[1])
        _join(
            entries,
            f"{parent}.gate_up_proj_bias",
            [name, up_bias],
            joined,
            lambda gate, up: torch.stack([gate, up], -1).flatten(1),
        )
    elif name.endswith(".experts.down_proj.bias"):
        entries[f"{parent}.down_proj_bias"] = entries.pop(name)
    elif name.endswith(".wo_a.weight") and len(shape) == 3:
        _join(entries, name, [name], (shape[0] * shape[1], shape[2]), lambda values: values.flatten(0, 1))
    elif model_type == "granitemoehybrid" and name.endswith(".mlp.gate_proj.weight"):
        halves = [name, f"{parent}.up_proj.weight"]
        joined = (2 * shape[0], shape[1])
        _join(entries, f"{parent}.gate_up_proj.weight", halves, joined, lambda gate, up: torch.cat([gate, up]))


def _join(
    entries: LazyTensors, name: str, parts: list[str], shape: tuple[int, ...], compute: Callable[..., Tensor]
) -> None:
    """Replace the entries `parts` by one entry, which `compute` makes from their values when it is loaded."""
    entries[name] = derived([entries.pop(part) for part in parts], shape, compute)


def _split(entries: LazyTensors, name: str, parts: list[str]) -> None:
    """Replace a fused entry by its `parts`, whose heights the checkpoint does not state.

    The first factor of a low-rank pair is as high as the second is wide. The other parts share what is left.
    """
    whole = entries.pop(name)
    seconds = [entries.get(part.replace("_a_proj.", "_b_proj.")) for part in parts]
    known = [second.info.shape[1] if second else 0 for second in seconds]
    heights = [rows or (whole.info.shape[0] - sum(known)) // known.count(0) for rows in known]
    for part, rows, end in zip(parts, heights, accumulate(heights), strict=True):
        entries[part] = derived([whole], (rows, *whole.info.shape[1:]), itemgetter(slice(end - rows, end)))


def _is_convolution(name: str, shape: tuple[int, ...]) -> bool:
    """Say whether a tensor is a kernel in PyTorch's order: depthwise along a sequence, or square over an image."""
    if len(shape) == 3:
        return shape[1] == 1 != shape[2] and name.endswith(("conv.weight", "conv1d.weight"))
    return len(shape) > 3 and name.endswith(".weight") and shape[-1] == shape[-2] != shape[1]
