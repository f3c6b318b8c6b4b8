"""MLX's names for a model's tensors: a rule, and each loader's exceptions to it."""

import re
from collections.abc import Iterable

from bitwright.model.graph import Graph
from bitwright.model.weight import NUMBERED, Weight

_NESTED_TOWERS = ("aya_", "cohere2", "gemma3", "llava", "minimax_m3", "mistral", "paligemma")
_CONVOLUTIONS = {f"{x}_conv1d": f"{x}_conv.conv" for x in "qkv"}
_STREAMS = ("fn", "base", "scale")
#: Parts of a name, replaced in order. A model's own rules read these back.
_SYNONYMS = {
    **{kind: {"switch_mlp": "experts"} for kind in ("afmoe", "gpt_oss", "llama4")},
    **{f"gemma4{kind}": {"switch_mlp": "experts.switch_glu"} for kind in ("", "_text", "_unified")},
    **{kind: {"language_model.model": "language_model"} for kind in ("idefics2", "idefics3", "smolvlm")},
    "bailing_hybrid": {"embed_tokens": "word_embeddings"},
    "ergo": {"switch_mlp": "experts", "attention.wqkv": "self_attn.qkv_proj", "attention.wo": "self_attn.o_proj"}
    | {f"feed_forward.{x}": f"mlp.{x}_proj" for x in ("up", "down")},
    "exaone": {"model": "transformer", "layers": "h", "embed_tokens": "wte", "norm": "ln_f"},
    "hy_v4": {f"hc_pre.hc_{x}_layer": f"hc_{x}_layer.hc_pre" for x in ("attn", "mlp")}
    | {f"{x}.linear_gate": f"{x}.gate_proj" for x in ("mlp", "shared_experts")}
    | {f"hc_head.hc_{x}": f"hc_head.hc_head_{x}" for x in _STREAMS},
    "kimi_linear": {"block_sparse_moe": "mlp"},
    "mllama": {"vision_model": "vision_tower"},
    "nemotron_h": {"model": "backbone"},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
}
#: Likewise, but MLX's alone, so `usual_name` undoes them.
_OWN = {
    "deepseek_v4": {f"hc_head.hc_{x}": f"hc_head.{x}" for x in _STREAMS}
    | {f"shared_experts.{w}": f"shared_experts.{named}" for named, w in NUMBERED.items()},
    "glm5_next": _CONVOLUTIONS,
    "gpt_neox": {"gpt_neox.layers": "model.h", "lm_head": "model.embed_out"}
    | {f"gpt_neox.{x}": f"model.{x}" for x in ("embed_in", "final_layer_norm")},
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
FUSED: dict[str, dict[str, tuple[str, ...]]] = {
    "glm5_next": {
        **{f"{x}.gate_up_proj": (f"{x}.gate_proj", f"{x}.up_proj") for x in ("mlp", "shared_experts")},
        **{f"self_attn.qkv_{x}": tuple(f"self_attn.{y}_{x}" for y in "qkv") for x in ("proj", "conv.conv")},
        "fbg_a_proj": ("f_a_proj", "b_proj", "g_a_proj"),
        "qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    },
    "hy_v4": {"switch_mlp.gate_up_proj": ("switch_mlp.gate_proj", "switch_mlp.up_proj")},
}


def mlx_prefixed(graph: Graph, weight: Weight) -> str:
    """In a model with towers, the language model is `language_model` and the towers lie beside it."""
    kind, name = graph.model_type, weight.name
    if not re.search("(language|text)_model", graph.prefix) and not kind.startswith("qwen3_5"):
        return name
    if name.startswith(f"{graph.prefix}."):
        return "language_model.model" + name.removeprefix(graph.prefix)
    if name.startswith(graph.head.removesuffix("weight")):
        return "language_model.lm_head." + name.rpartition(".")[2]
    name = (name if kind == "mistral_large4" else weight.published or name).removeprefix("model.")
    tower = "vision_tower.vision_model." if kind.startswith(_NESTED_TOWERS) else "vision_tower."
    return re.sub(r"^(visual|vision_tower)\.(vision_model\.)?", tower, name)


def mlx_name(graph: Graph, weight: Weight) -> str:
    kind, name = graph.model_type, mlx_prefixed(graph, weight)
    name = name.replace(".experts.", ".switch_mlp.") if weight.stacked else name
    own = {} if kind == "granitemoehybrid" and graph.experts else _OWN.get(kind, {})
    return _replaced(name, [*_SYNONYMS.get(kind, {}).items(), *own.items()])


def usual_name(model_type: str, name: str) -> str:
    """What the inventory can place. It undoes prefixes and `switch_mlp` itself."""
    return _replaced(name, [(new, old) for old, new in _OWN.get(model_type, {}).items()])


def loaded_as(model_type: str, module: str) -> str:
    return _replaced(module, [(part, whole) for whole, parts in FUSED.get(model_type, {}).items() for part in parts])


def _replaced(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        name = re.sub(rf"(?<![^.]){re.escape(old)}(?![A-Za-z_])", new, name)
    return name
