"""A config that describes another model than the tensors do."""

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
_SHARES_KEYS = re.compile("kv_shar|kv_source|shared?_kv|k_eq_v|use_cla$")


def check_config(survey: StoredLayout) -> list[Finding]:
    checkpoint = survey.checkpoint
    text = [weight for weight in survey.weights.values() if role_of(weight.name) not in TOWERS]
    findings = _check_shapes(survey, [weight for weight in text if not _OWN_WIDTH.search(weight.name)])
    # Absence means nothing while a shard is missing, and that has its own finding.
    if not absent_shards(checkpoint) and all(
        shard.tensors or not shard.truncated for shard in checkpoint.shards.values()
    ):
        findings += _check_layers(survey, text) + _check_experts(survey, text) + _check_head(survey, text)
        findings = findings or _check_missing(survey)
    return findings


def _mismatch(names: list[str], message: str) -> list[Finding]:
    return finding("config-mismatch", "error", names, message, _REMEDY)


def _check_shapes(survey: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    config = survey.checkpoint.config
    tables = ("embed_tokens.weight", "lm_head.weight")
    # Per setting: the tensors that show it, and on which axis.
    shown_by: dict[str, tuple[tuple[str, ...], int]] = {
        "vocab_size": (tables, 0),
        "hidden_size": ((*tables, ".input_layernorm.weight", ".mlp.up_proj.weight"), -1),
        "intermediate_size": ((".mlp.up_proj.weight",), 0),
        "moe_intermediate_size": ((".experts.0.up_proj.weight", ".experts.0.w3.weight"), 0),
    }
    findings = []
    for key, (endings, axis) in shown_by.items():
        if value := count(config, key):
            found = [
                w for w in weights if w.name.endswith(endings) and w.shape and w.packing != "other" and not w.fault
            ]
            # Some architectures widen a few layers by a rule of their own, so one that agrees clears the rest.
            excused = "intermediate" in key and any(weight.shape[axis] == value for weight in found)
            # Others give the embedding a few more rows than the head, for tokens that are only read.
            agrees = any(w.name.endswith(tables[1]) and w.shape[0] == value for w in found)
            excused |= key == "vocab_size" and agrees and all(0 <= w.shape[0] - value <= 8 for w in found)
            wrong = [] if excused else [weight for weight in found if weight.shape[axis] != value]
            if wrong:
                message = f"config.json has {key} = {value}, but these tensors have {wrong[0].shape[axis]}."
                findings += _mismatch([weight.name for weight in wrong], message)
    return findings


def _check_layers(survey: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    config = survey.checkpoint.config
    layers, extra = count(config, "num_hidden_layers", "n_layer"), count(config, *MTP_COUNT) or 0
    numbered = {weight.name: layer_of(weight.name) for weight in weights if not is_mtp(weight.name, None)}
    present = {layer for layer in numbered.values() if layer is not None}
    findings = []
    if layers and present and not count(config, "n_recurrent_layers", "num_layers_per_stack"):  # those run in loops
        absent = [f"layer {layer}" for layer in range(min(layers, len(present) + _MOST_NAMED)) if layer not in present]
        findings += _mismatch(absent, f"config.json declares {layers} layers, and these have no tensors.")
        predictors = {numbered[name] for name in numbered if ".eh_proj" in name}
        unused = {layer for layer in present if layer >= layers + extra} - predictors
        surplus = [name for name, layer in numbered.items() if layer in unused]
        findings += _mismatch(
            surplus, f"config.json declares {layers} layers, so loaders drop or refuse these tensors."
        )
    predicts = any(is_mtp(weight.name, layers) for weight in weights)
    if extra and not predicts and not survey.checkpoint.store.exists("mtp.safetensors"):
        key = next(key for key in MTP_COUNT if setting(config, key))
        findings += finding(
            "mtp-absent",
            "warning",
            [key],
            "config.json declares multi-token prediction, but its tensors are gone, so speculative decoding fails.",
            f"Copy the MTP tensors from the original, or set {key} to 0.",
        )
    return findings


def _check_experts(survey: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    config = survey.checkpoint.config
    experts = count(config, *EXPERT_COUNT)
    if not experts or isinstance(setting(config, "moe_intermediate_size"), list):  # a set for each modality
        return []
    wrong = []
    members: dict[str, Counter[str]] = defaultdict(Counter)
    for weight in weights:
        role = role_of(weight.name)
        if role is Role.EXPERT and (found := _EXPERT.fullmatch(weight.name)):
            members[found[1]][found[3]] += 1
        elif role is Role.EXPERT and len(weight.shape) == 3 and weight.shape[0] != experts:
            wrong.append(weight.name)
        elif role is Role.ROUTER and len(weight.shape) == 2 and not _NO_CHOICE.search(weight.name):
            outputs = {experts + (count(config, key) or 0) for key in ("zero_expert_num", "n_shared_experts")}
            judged = weight.packing not in ("other", "integer")  # a table from tokens to experts is in integers
            wrong += [weight.name] if judged and outputs.isdisjoint(weight.shape) else []
    wrong += [f"{parent}.*.{part}" for parent, parts in members.items() for part, n in parts.items() if n != experts]
    return _mismatch(wrong, f"config.json declares {experts} experts, and these tensors hold another number.")


def _check_head(survey: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    config = survey.checkpoint.config
    untied = config.get("tie_word_embeddings", setting(config, "tie_word_embeddings")) is False
    generates = re.search("ForCausalLM|ForConditionalGeneration", str(config.get("architectures")))
    embeds = any(weight.name.endswith("embed_tokens.weight") for weight in weights)
    if untied and generates and embeds and not any(role_of(weight.name) is Role.HEAD for weight in weights):
        return _mismatch(["lm_head.weight"], "config.json does not tie the output head, and there is none.")
    return []


def _check_missing(survey: StoredLayout) -> list[Finding]:
    config = survey.checkpoint.config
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
    padded = {f"{weight.module}.bias" for weight in survey.weights.values() if weight.packing in ("gptq", "awq")}
    names = [name for name in survey.weights if name not in padded]
    if count(config, *EXPERT_COUNT):  # their parts have been counted, so the first stands for all
        names = [name for name in names if ".experts.0." in name or not _EXPERT.fullmatch(name)]
    return check_missing({name: survey.weights[name].shape for name in names}, traits)
