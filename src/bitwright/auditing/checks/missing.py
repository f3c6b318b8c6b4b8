"""Find the weights that a model lacks, without its code.

There are three kinds of evidence: the same module in other layers has more parts, a module has only some of a set of
matrices that go together, or the model lacks an embedding or a final norm.
"""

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
    """A model's settings say this about the weights that it needs."""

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
    """Return a finding for the weights that a model with these tensors lacks, if there are any."""
    shapes = {name: shape for name, shape in shapes.items() if not is_mtp(name, traits.layers)}
    in_layers = [name for name in shapes if layer_of(name) is not None]
    matrices = (name for name in in_layers if len(shapes[name]) > 1)
    absent = [*_fewer_than_siblings(_parts_by_module(in_layers)), *_incomplete(_parts_by_module(matrices), traits)]

    names = set()
    for module, part in absent:
        is_shared = traits.shares_keys and _KEYS.fullmatch(part)
        is_optional_sublayer = traits.uneven and module[-1].isdigit()
        if not is_shared and not is_optional_sublayer:
            names.add(f"{module}.{part}")
    # Where both a module and one of its parts are reported, the part is enough.
    names -= {name.rpartition(".")[0] for name in names}
    if any(name.endswith(_EMBEDDING_NORMS) for name in shapes):
        names = {name for name in names if not name.endswith(".0.attn_norm")}
    missing = [*_missing_outside_layers(shapes, traits), *sorted(names)]
    return finding("tensor-missing", "error", missing, "These weights are missing.", "Fetch or export the model again.")


def _parts_by_module(names: Iterable[str]) -> dict[str, set[str]]:
    """Return the names of the direct children of each layer, and of each module in one."""
    parts: dict[str, set[str]] = defaultdict(set)
    for name in names:
        known = False
        while name and not known:
            name, _, part = name.rpartition(".")
            known = name in parts
            parts[name].add(part)
    return {module: children for module, children in parts.items() if layer_of(module) is not None}


def _fewer_than_siblings(parts: dict[str, set[str]]) -> Iterator[tuple[str, str]]:
    """Yield each module and part that it lacks, although the same module in other layers or experts has it.

    A module of another kind has other parts. One that has lost a weight only has fewer.
    """
    # Siblings have one name but for their numbers, and are grouped by the parts that they have.
    families: dict[str, dict[frozenset[str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for module, children in parts.items():
        without_packing = frozenset(part for part in children if not _PACKING.fullmatch(part))
        families[_NUMBER.sub(r"\1", module)][without_packing].append(module)

    for siblings in families.values():
        for present, modules in siblings.items():
            fuller = min((other for other in siblings if other > present), key=len, default=present)
            is_lone_exception = len(modules) == 1 and len(siblings[fuller]) >= _MANY and bool(layer_of(modules[0]))
            synonyms = {part for names in _ALIKE if names & present for part in names}
            for part in fuller - present - synonyms:
                if is_lone_exception or _JUDGED.fullmatch(part):
                    yield from ((module, part) for module in modules)


def _incomplete(parts: dict[str, set[str]], traits: Traits) -> Iterator[tuple[str, str]]:
    """Yield each module and matrix that it lacks, where it has at least half of a set that goes together."""
    for module, children in parts.items():
        lacking = min((whole - children for whole in _TOGETHER if children <= whole), key=len, default=())
        if len(lacking) <= len(children):
            yield from ((module, part) for part in lacking if traits.gated or part not in _GATES)


def _missing_outside_layers(shapes: Mapping[str, tuple[int, ...]], traits: Traits) -> Iterator[str]:
    text = [name for name in shapes if role_of(name) not in TOWERS]
    outside = {name: shapes[name] for name in text if layer_of(name) is None}
    vocabulary_sized = {
        role_of(name) for name, shape in outside.items() if len(shape) > 1 and 2 * max(shape) >= traits.vocabulary
    }
    if traits.untied:  # Otherwise the head may be the embedding.
        vocabulary_sized.discard(Role.HEAD)
    if not vocabulary_sized and any(role_of(name) is Role.ATTENTION for name in text):
        yield "the embedding"
    has_vector = any(len(shape) == 1 for shape in outside.values())
    if not has_vector and any(name.endswith(_SECOND_NORMS) for name in text):
        yield "the final norm"
