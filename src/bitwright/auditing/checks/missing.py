"""Weights that a model lacks. Without its code, the evidence is what its other layers have, and what goes together."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from bitwright.auditing.results import Finding, finding
from bitwright.model.graph.roles import TOWERS, Role, is_mtp, layer_of, role_of

_NUMBER = re.compile(r"\b(layers|h|blocks|blk|experts)\.\d+")
_PACKING = re.compile(r"scales?|biases|qzeros|g_idx|signs|(?:weight|input)_(?:scale|shape|zero)\w*")
#: The parts that sibling modules are compared by. Architectures put others in a few layers only.
_JUDGED = re.compile(
    r"(?:attn_|ffn_|ssm_)?(?:weight|bias|\w*proj\w*|[qk]_\w*norm|kv_[ab]\w*|query|key|value|[qkv]|[qkv]_[ab]|qkv|out|output|gate|up|down"
    r"|\w+_(?:exps|shexp)|gate_inp|conv1d|sinks|a|dt)|(?:input|(?:pre|post)_(?:attention|feedforward))_layernorm"
    r"|(?:ffn|operator|attention|post_attention|post_ffw)_norm|norm[12]?|ln_?\d|w[123qkvo]|(?:linear_)?fc\d?|dense"
    r"|dense_\w+_to_\w+|query_key_value|c_attn|c_fc|(?:input|output)_linear|router|experts|shared_experts?|switch_mlp"
    r"|shared_expert_gate|e_score_correction_bias|expert_bias|exp_probs_b|A_log|D|dt_bias|conv|attn_norm"
    r"|self_attn|linear_attn|attn|attention|mixer|mlp|feed_forward|block_sparse_moe"
)
#: Names of one sublayer. A converter may spread it over two of them in some layers.
_ALIKE = ({"mlp", "feed_forward"}, {"self_attn", "attention"})
#: Any part counts if so many siblings have it, and just one, past the first layer, does not.
_MANY = 7
_ATTENTION = "attn_q attn_k attn_v attn_output"
#: The matrices of one module. One that has some of a set, and no others, needs the rest.
_TOGETHER = [
    frozenset(parts.split())
    for parts in (
        *("q_proj k_proj v_proj o_proj", "q_proj k_proj v_proj out_proj", "q_proj k_proj v_proj dense"),
        *("qkv_proj o_proj", "gate_up_proj down_proj", "gate_proj up_proj down_proj", "w1 w2 w3", "self_attn mlp"),
        *(
            f"{_ATTENTION} ffn_gate ffn_up ffn_down",
            f"{_ATTENTION} ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps",
        ),
    )
]
_KEYS = re.compile(r"(?:attn_)?[kv](?:_proj|_norm)?")
_GATES = ("gate_proj", "w3", "ffn_gate", "ffn_gate_exps")
#: These may stand in for the first block's norm.
_EMBEDDING_NORMS = ("embeddings.norm.weight", "token_embd_norm.weight")
#: A model whose blocks have one of these ends with a norm.
_SECOND_NORMS = (".post_attention_layernorm.weight", ".ffn_norm.weight")


class Traits(NamedTuple):
    """What a model's settings say about the weights that it needs."""

    layers: int | None
    #: Whether its MLPs are known to have a gate.
    gated: bool
    #: Whether some layers have no keys or values of their own.
    shares_keys: bool
    #: Whether some layers have no attention or no MLP.
    uneven: bool
    #: Whether it needs an embedding beside its head.
    untied: bool
    vocabulary: int = 0


def check_missing(shapes: Mapping[str, tuple[int, ...]], traits: Traits) -> list[Finding]:
    shapes = {name: shape for name, shape in shapes.items() if not is_mtp(name, traits.layers)}
    inner = [name for name in shapes if layer_of(name) is not None]
    absent = [
        *_fewer_than_siblings(_parts(inner)),
        *_incomplete(_parts(n for n in inner if len(shapes[n]) > 1), traits),
    ]
    names = {
        f"{module}.{part}"
        for module, part in absent
        if not (traits.shares_keys and _KEYS.fullmatch(part)) and not (traits.uneven and module[-1].isdigit())
    }
    names -= {name.rpartition(".")[0] for name in names}
    if any(name.endswith(_EMBEDDING_NORMS) for name in shapes):
        names = {name for name in names if not name.endswith(".0.attn_norm")}
    message, remedy = "These weights are missing.", "Fetch or export the model again."
    return finding("tensor-missing", "error", [*_ends(shapes, traits), *sorted(names)], message, remedy)


def _parts(names: Iterable[str]) -> dict[str, set[str]]:
    """What each layer, and each module in one, directly holds."""
    parts: dict[str, set[str]] = defaultdict(set)
    for name in names:
        known = False
        while name and not known:
            name, _, part = name.rpartition(".")
            known = name in parts
            parts[name].add(part)
    return {module: own for module, own in parts.items() if layer_of(module) is not None}


def _fewer_than_siblings(parts: dict[str, set[str]]) -> Iterator[tuple[str, str]]:
    """A module of another kind has other parts. One that has lost a weight only has fewer."""
    kinds: dict[str, dict[frozenset[str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for module, own in parts.items():
        kinds[_NUMBER.sub(r"\1", module)][frozenset(part for part in own if not _PACKING.fullmatch(part))].append(
            module
        )
    for siblings in kinds.values():
        for held, modules in siblings.items():
            fuller = min((other for other in siblings if other > held), key=len, default=held)
            alone = len(modules) == 1 and len(siblings[fuller]) >= _MANY and bool(layer_of(modules[0]))
            others = fuller - held - {part for names in _ALIKE if names & held for part in names}
            lacking = [part for part in others if alone or _JUDGED.fullmatch(part)]
            yield from ((module, part) for part in lacking for module in modules)


def _incomplete(parts: dict[str, set[str]], traits: Traits) -> Iterator[tuple[str, str]]:
    for module, own in parts.items():
        lacking = min((whole - own for whole in _TOGETHER if own <= whole), key=len, default=())
        if len(lacking) <= len(own):
            yield from ((module, part) for part in lacking if traits.gated or part not in _GATES)


def _ends(shapes: Mapping[str, tuple[int, ...]], traits: Traits) -> Iterator[str]:
    text = [name for name in shapes if role_of(name) not in TOWERS]
    outer = {name: len(shapes[name]) for name in text if layer_of(name) is None}
    tables = {role_of(name) for name, rank in outer.items() if rank > 1 and 2 * max(shapes[name]) >= traits.vocabulary}
    if tables <= ({Role.HEAD} if traits.untied else set()) and any(role_of(name) is Role.ATTENTION for name in text):
        yield "the embedding"
    if 1 not in outer.values() and any(name.endswith(_SECOND_NORMS) for name in text):
        yield "the final norm"
