"""A tensor's role, and a guess at it from its name, for the commands that read only headers."""

import re
from enum import StrEnum


class Role(StrEnum):
    """What a tensor does in its model."""

    EMBEDDING = "embedding"
    HEAD = "head"
    ATTENTION = "attention"
    MLP = "mlp"
    EXPERT = "expert"
    SHARED_EXPERT = "shared_expert"
    ROUTER = "router"
    SELECTION_BIAS = "selection_bias"
    INDEXER = "indexer"
    NORM = "norm"
    CONVOLUTION = "convolution"
    STATE = "state"
    VISION = "vision"
    AUDIO = "audio"
    MTP = "mtp"
    OTHER = "other"


#: Roles whose matrices are measured and rounded.
QUANTIZABLE = frozenset({Role.EMBEDDING, Role.HEAD, Role.ATTENTION, Role.MLP, Role.EXPERT, Role.SHARED_EXPERT})
TOWERS = frozenset({Role.VISION, Role.AUDIO})

_ROUTERS = r"(?:mlp|block_sparse_moe|feed_forward|moe|mixer|ffn)\.(?:gate|router)(?:\.layer|\.wg|\.proj|\.linear)?"

# First match wins. A pattern must match whole parts of the dotted name, so `mlp.gate` is not `mlp.gate_proj`.
_PATTERNS = (
    (Role.VISION, r"visual|vision_\w+|multi_modal_projector|connector|mm_projector"),
    (Role.AUDIO, r"audio_\w+"),
    (
        Role.SELECTION_BIAS,
        rf"e_score_correction_bias|e_score_correction|expert_bias|router_bias|exp_probs_b|ffn_gate_inp\.bias|{_ROUTERS}\.bias",
    ),
    (Role.ROUTER, rf"{_ROUTERS}|shared_expert_gate|ffn_gate_inp(?:_shexp)?"),
    (Role.NORM, r"\w{0,40}norm\w{0,10}|ln_\w+|LayerNorm"),
    (Role.INDEXER, r"indexer"),
    (Role.EXPERT, r"experts|switch_mlp|ffn_\w{2,7}_exps|block_sparse_moe\.(?:input|output)_linear"),
    (Role.SHARED_EXPERT, r"shared_experts?|shared_mlp|ffn_\w{2,4}_shexp"),
    (Role.CONVOLUTION, r"conv1d|conv\.conv"),
    (Role.STATE, r"A_log|dt_bias|D|sinks"),
    (Role.ATTENTION, r"self_attn|linear_attn|attn|attention|conv|mixer|mamba|(?:attn|ssm)_\w{1,12}|shortconv"),
    (Role.MLP, r"mlp|feed_forward|ffn|ffn_(?:gate|up|down)|(?:intermediate|output)\.dense"),
    (Role.EMBEDDING, r"embed_tokens|tok_embeddings|word_embeddings|wte|token_embd|embeddings"),
    (Role.HEAD, r"lm_head|shared_head|(?<=^\.)(?:output|(?:model\.)?head)"),
)
_RULES = [(role, re.compile(rf"\.(?:{pattern})\.", re.ASCII)) for role, pattern in _PATTERNS]
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks|blk)\.(\d{1,6})(?:\.|$)", re.ASCII)
_MTP = re.compile(r"(?:^|\.)(?:mtp|mtp_layers|nextn)\.")
_NUMBER = re.compile(r"\.\d+(?=\.)", re.ASCII)
_known: dict[str, Role] = {}


def role_of(name: str) -> Role:
    """Guess the role of a tensor or module. One inside an MTP block has its ordinary role here; see `is_mtp`."""
    pattern = _NUMBER.sub(".0", f".{name}.")  # 100,000 names share a few dozen patterns.
    if pattern not in _known:
        _known[pattern] = next((role for role, rule in _RULES if rule.search(pattern)), Role.OTHER)
    return _known[pattern]


def layer_of(name: str) -> int | None:
    """Return the number of the block that a name lies in, if it lies in one."""
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def is_mtp(name: str, layers: int | None) -> bool:
    """Return whether a tensor is in a multi-token-prediction block, which the ordinary forward pass never runs."""
    if _MTP.search(name):
        return True
    layer = layer_of(name)
    beyond = layer is not None and layers is not None and layer >= layers
    return beyond and role_of(name) not in TOWERS
