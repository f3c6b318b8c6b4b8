"""Find where a config describes another model than the tensors do."""

import re
from collections import Counter, defaultdict

from bitwright.auditing.checks.files import absent_shards
from bitwright.auditing.checks.missing import Traits, check_missing
from bitwright.auditing.results import Finding, finding
from bitwright.formats.read.config import mapping
from bitwright.formats.read.layout import StoredLayout, StoredWeight
from bitwright.model.graph.roles import TOWERS, Role, is_mtp, layer_of, role_of
from bitwright.model.graph.settings import EXPERT_COUNT, MTP_COUNT, count, setting

_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.(.*)")
#: A shared expert's gate, and the layers of a router that is an MLP.
_NO_CHOICE = re.compile(r"shared_expert|\.(?:down_proj|router_mlp)\.")
_REMEDY = "Restore the config that belongs to these weights, or export the model again."
_MOST_NAMED = 1_000
#: Modules that have widths of their own: a tower, and a block that takes the embedding beside the hidden state.
_OWN_WIDTH = re.compile(r"^vit\.|\.shared_transf")
#: A setting with such a name means that some layers have no keys or values of their own.
_SHARES_KEYS = re.compile("kv_shar|kv_source|shared?_kv|k_eq_v|use_cla$")
_HEAD = "lm_head.weight"
_VOCABULARY_MATRICES = ("embed_tokens.weight", _HEAD)
#: For each setting, the endings of the tensors that show it, and the axis on which they do.
_SHOWN_BY: dict[str, tuple[tuple[str, ...], int]] = {
    "vocab_size": (_VOCABULARY_MATRICES, 0),
    "hidden_size": ((*_VOCABULARY_MATRICES, ".input_layernorm.weight", ".mlp.up_proj.weight"), -1),
    "intermediate_size": ((".mlp.up_proj.weight",), 0),
    "moe_intermediate_size": ((".experts.0.up_proj.weight", ".experts.0.w3.weight"), 0),
}


def check_config(layout: StoredLayout) -> list[Finding]:
    """Return the findings on widths, layers, experts, the head and missing weights."""
    checkpoint = layout.checkpoint
    text = [weight for weight in layout.weights.values() if role_of(weight.name) not in TOWERS]
    findings = _check_shapes(layout, [weight for weight in text if not _OWN_WIDTH.search(weight.name)])
    # Absence means nothing while a shard is missing, and that has its own finding.
    lacks_a_header = any(shard.truncated and not shard.tensors for shard in checkpoint.shards.values())
    if not absent_shards(checkpoint) and not lacks_a_header:
        findings += _check_layers(layout, text) + _check_experts(layout, text) + _check_head(layout, text)
        findings = findings or _check_missing(layout)
    return findings


def _mismatch(names: list[str], message: str) -> list[Finding]:
    return finding("config-mismatch", "error", names, message, _REMEDY)


def _check_shapes(layout: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    readable = [weight for weight in weights if weight.shape and weight.packing != "other" and not weight.fault]
    findings = []
    for key, (endings, axis) in _SHOWN_BY.items():
        stated = count(layout.checkpoint.config, key)
        if not stated:
            continue
        showing = [weight for weight in readable if weight.name.endswith(endings)]
        wrong = [weight for weight in showing if weight.shape[axis] != stated]
        if wrong and not _may_differ(key, stated, showing):
            message = f"config.json has {key} = {stated}, but these tensors have {wrong[0].shape[axis]}."
            findings += _mismatch([weight.name for weight in wrong], message)
    return findings


def _may_differ(key: str, stated: int, weights: list[StoredWeight]) -> bool:
    """Tell whether the tensors that show a setting depart from it only as sound architectures do."""
    if "intermediate" in key:
        # Some widen a few layers by a rule of their own, so one that agrees clears the rest.
        return any(weight.shape[0] == stated for weight in weights)
    if key == "vocab_size":
        # Others give the embedding a few more rows than the head, for tokens that are only read.
        head_agrees = any(weight.name.endswith(_HEAD) and weight.shape[0] == stated for weight in weights)
        return head_agrees and all(0 <= weight.shape[0] - stated <= 8 for weight in weights)
    return False


def _check_layers(layout: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    config = layout.checkpoint.config
    layers = count(config, "num_hidden_layers", "n_layer")
    mtp_layers = count(config, *MTP_COUNT) or 0
    runs_in_loops = count(config, "n_recurrent_layers", "num_layers_per_stack")
    numbered = {weight.name: layer_of(weight.name) for weight in weights if not is_mtp(weight.name, None)}
    present = {layer for layer in numbered.values() if layer is not None}
    findings = []
    if layers and present and not runs_in_loops:
        absent = [f"layer {layer}" for layer in range(min(layers, len(present) + _MOST_NAMED)) if layer not in present]
        findings += _mismatch(absent, f"config.json declares {layers} layers, and these have no tensors.")
        predictors = {numbered[name] for name in numbered if ".eh_proj" in name}
        unused = {layer for layer in present if layer >= layers + mtp_layers} - predictors
        surplus = [name for name, layer in numbered.items() if layer in unused]
        findings += _mismatch(
            surplus, f"config.json declares {layers} layers, so loaders drop or refuse these tensors."
        )
    has_mtp = any(is_mtp(weight.name, layers) for weight in weights)
    if mtp_layers and not has_mtp and not layout.checkpoint.store.exists("mtp.safetensors"):
        key = next(key for key in MTP_COUNT if setting(config, key))
        findings += finding(
            "mtp-absent",
            "warning",
            [key],
            "config.json declares multi-token prediction, but its tensors are gone, so speculative decoding fails.",
            f"Copy the MTP tensors from the original, or set {key} to 0.",
        )
    return findings


def _check_experts(layout: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    config = layout.checkpoint.config
    experts = count(config, *EXPERT_COUNT)
    has_a_set_per_modality = isinstance(setting(config, "moe_intermediate_size"), list)
    if not experts or has_a_set_per_modality:
        return []
    wrong = []
    parts_by_parent: dict[str, Counter[str]] = defaultdict(Counter)
    for weight in weights:
        role = role_of(weight.name)
        if role is Role.EXPERT and (single := _EXPERT.fullmatch(weight.name)):
            parent, _, part = single.groups()
            parts_by_parent[parent][part] += 1
        elif role is Role.EXPERT and len(weight.shape) == 3 and weight.shape[0] != experts:
            wrong.append(weight.name)
        elif role is Role.ROUTER and len(weight.shape) == 2 and not _NO_CHOICE.search(weight.name):
            outputs = {experts + (count(config, key) or 0) for key in ("zero_expert_num", "n_shared_experts")}
            # A router in integers is a table from tokens to experts, whose shape does not show their number.
            if weight.packing not in ("other", "integer") and outputs.isdisjoint(weight.shape):
                wrong.append(weight.name)
    for parent, parts in parts_by_parent.items():
        wrong += [f"{parent}.*.{part}" for part, found in parts.items() if found != experts]
    return _mismatch(wrong, f"config.json declares {experts} experts, and these tensors hold another number.")


def _check_head(layout: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    config = layout.checkpoint.config
    untied = config.get("tie_word_embeddings", setting(config, "tie_word_embeddings")) is False
    generates = re.search("ForCausalLM|ForConditionalGeneration", str(config.get("architectures")))
    embeds = any(weight.name.endswith("embed_tokens.weight") for weight in weights)
    if untied and generates and embeds and not any(role_of(weight.name) is Role.HEAD for weight in weights):
        return _mismatch(["lm_head.weight"], "config.json does not tie the output head, and there is none.")
    return []


def _check_missing(layout: StoredLayout) -> list[Finding]:
    config = layout.checkpoint.config
    settings = mapping(config.get("text_config")) | config
    traits = Traits(
        layers=count(config, "num_hidden_layers", "n_layer"),
        gated=setting(config, "mlp_hidden_act", "hidden_act") in ("silu", "swish"),
        shares_keys=any(value and _SHARES_KEYS.search(key) for key, value in settings.items()),
        uneven=bool(settings.get("block_configs")),
        untied=settings.get("tie_word_embeddings") is False,
        vocabulary=count(config, "vocab_size") or 0,
    )
    # Some exporters give a bias of zeros to each linear that they pack, and to no other.
    padded = {f"{weight.module}.bias" for weight in layout.weights.values() if weight.packing in ("gptq", "awq")}
    names = [name for name in layout.weights if name not in padded]
    if count(config, *EXPERT_COUNT):  # The experts' parts have been counted, so the first expert stands for all.
        names = [name for name in names if ".experts.0." in name or not _EXPERT.fullmatch(name)]
    return check_missing({name: layout.weights[name].shape for name in names}, traits)
