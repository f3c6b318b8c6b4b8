"""The files in which Cactus expects each tensor."""

import re

from bitwright.model.graph.trace import Graph
from bitwright.model.weights.weight import NUMBERED, Weight

#: Cactus's name for each family that it converts.
ADAPTERS = {
    "llama": "generic",
    **dict.fromkeys(("lfm2", "lfm2_moe"), "lfm2"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_vl_moe"), "qwen"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "qwen"),
}

#: Patterns for the names within a block, each with Cactus's name. The first that matches a whole name wins.
_BLOCK = (
    (r"self_attn\.([qkv])_proj\.weight", r"attn_\1"),
    (r"self_attn\.(?:o|out)_proj\.weight", "attn_output"),
    (r"self_attn\.([qk])_(?:layer)?norm\.weight", r"attn_\1_norm"),
    (r"(?:input_layernorm|operator_norm)\.weight", "input_norm"),
    (r"(?:post_attention_layernorm|ffn_norm)\.weight", "post_attn_norm"),
    (r"mlp\.(gate|up|down)_proj\.weight", r"ffn_\1"),
    (r"feed_forward\.w1\.weight", "ffn_gate"),
    (r"feed_forward\.w3\.weight", "ffn_up"),
    (r"feed_forward\.w2\.weight", "ffn_down"),
    (r"conv\.conv\.weight", "conv_depthwise"),
    (r"(?:feed_forward|mlp)\.gate\.weight", "moe_router"),
    (r"feed_forward\.expert_bias", "moe_expert_bias"),
    (r"linear_attn\.in_proj_(\w+)\.weight", r"linear_attn_\1"),
    (r"linear_attn\.out_proj\.weight", "linear_attn_output"),
)
#: Parts of the names in Qwen's vision tower, which are replaced in order.
_TOWER = (
    ("model.visual.", "vision_"),
    ("patch_embed.proj", "patch_embedding"),
    ("pos_embed", "position_embedding"),
    ("blocks.", "layer_"),
    (".norm1", ".layer_norm1"),
    (".norm2", ".layer_norm2"),
    (".attn.qkv", ".self_attn_qkv"),
    (".attn.proj", ".self_attn_out"),
    (".mlp.linear_", ".ffn_"),
)


def file_name(graph: Graph, weight: Weight, expert: int | None) -> str:
    """Return the name of the file that holds a weight, or one expert of a stack."""
    name = weight.name
    is_bias = name.endswith(".bias")
    if expert is not None:
        return f"layer_{weight.layer}_moe_expert_{expert}_{NUMBERED[weight.part]}.weights"
    if name.startswith("model.visual."):
        for old, new in _TOWER:
            name = name.replace(old, new)
        return f"{_flat(name)}.bias.weights" if is_bias else f"{_flat(name)}.weights"
    if weight.layer is None:
        tables = {graph.embedding: "token_embeddings", graph.head: "output_weight"}
        stem = tables.get(name, "output_norm" if weight.part in ("norm", "embedding_norm") else _flat(name))
    else:
        within_block = name.removeprefix(f"{graph.blocks}.{weight.layer}.")
        stem = f"layer_{weight.layer}_{_name_in_block(within_block)}"
    return f"{stem}.bias" if is_bias else f"{stem}.weights"


def _name_in_block(name: str) -> str:
    for pattern, template in _BLOCK:
        if match := re.fullmatch(pattern, name):
            return match.expand(template)
    return _flat(name)


def _flat(name: str) -> str:
    """Return Cactus's name for a tensor that it has no rule for: the module's path, with underscores for dots."""
    return re.sub(r"\W", "_", name.removesuffix(".weight").removesuffix(".bias"))
