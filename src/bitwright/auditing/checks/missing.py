"""Weights that a model lacks. Without its code, the evidence is what its other layers have, and what goes together."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from bitwright.auditing.results import Finding, finding
from bitwright.model.roles import Role, is_mtp, layer_of, role_of

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
#: The parts that are judged. Architectures put others in a few layers only.
_JUDGED = re.compile(
    r"weight|bias|\w*proj\w*|\w*norm\w*|ln_?\d|w[123qkvo]|(?:linear_)?fc\d?|dense\w*|[qkv]|qkv|query_key_value|c_attn"
    r"|c_fc|out|output|gate|up|down|\w+_(?:exps|shexp|linear)|gate_inp|router|experts|shared_experts?|switch_mlp"
    r"|e_score_correction_bias|expert_bias|A_log|D|dt_bias|conv1d|conv|sinks|[qk]_[ab]|kv_a_mqa|kv_b|v_b|in"
    r"|self_attn|linear_attn|attn|attention|mixer|mlp|ffn|ssm|feed_forward|block_sparse_moe"
)
#: Parts of one module. It has all of one set, or at most one of its parts.
_TOGETHER = [
    frozenset(parts.split())
    for parts in (
        *("q_proj k_proj v_proj o_proj", "q_proj k_proj v_proj out_proj", "q_proj k_proj v_proj dense"),
        *("q_proj kv_a_proj_with_mqa kv_a_layernorm o_proj", "q_a_proj q_b_proj kv_a_proj_with_mqa kv_a_layernorm o_proj"),
        *("gate_proj up_proj down_proj", "w1 w2 w3", "q k v output", "gate_exps up_exps down_exps gate_inp"),
    )
]
_KEYS = re.compile(r"[kv](?:_proj|_norm)?")


def check_missing(names: Iterable[str], *, layers: int | None, shares_keys: bool, uneven: bool) -> list[Finding]:
    """With `shares_keys` some layers have no keys or values of their own, and with `uneven` no attention or MLP."""
    names = [name for name in names if not is_mtp(name, layers)]
    parts: dict[str, set[str]] = defaultdict(set)
    for name in names:
        while name:
            name, _, part = name.rpartition(".")
            parts[name].add(part)
    absent = [*_fewer_than_siblings(parts, uneven), *_incomplete(parts)]
    absent = [f"{module}.{part}" for module, part in absent if not (shares_keys and _KEYS.fullmatch(part))]
    message, remedy = "These weights are missing.", "Fetch or export the model again."
    return finding("tensor-missing", "error", sorted(absent) + _ends(names), message, remedy)


def _fewer_than_siblings(parts: dict[str, set[str]], uneven: bool) -> Iterator[tuple[str, str]]:
    """A module of another kind has other parts. One that has lost a weight only has fewer."""
    kinds: dict[str, dict[frozenset[str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for module, own in parts.items():
        if layer_of(module) is not None and not (uneven and module[-1].isdigit()):
            kinds[_NUMBER.sub("*", module)][frozenset(filter(_JUDGED.fullmatch, own))].append(module)
    for siblings in kinds.values():
        for own, modules in siblings.items():
            if fuller := [other for other in siblings if other > own]:
                yield from ((module, part) for module in modules for part in min(fuller, key=len) - own)


def _incomplete(parts: dict[str, set[str]]) -> Iterator[tuple[str, str]]:
    for module, own in parts.items():
        lacking = [whole - own for whole in _TOGETHER if len(whole & own) > 1]
        if lacking and all(lacking) and len(fewest := min(lacking, key=len)) == 1:
            yield from ((module, part) for part in fewest)


def _ends(names: list[str]) -> list[str]:
    return []
