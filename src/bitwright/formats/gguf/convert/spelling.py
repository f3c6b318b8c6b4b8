"""Present a model to llama.cpp's converter as the checkpoint that it expects.

The converter takes only the names and the storage of experts that a family's makers publish, and a source may have
been saved otherwise. A `Spelling` is one way to name and store the tensors. `trace.py` tries them in turn.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from itertools import product, takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from bitwright.formats.base import plain_config
from bitwright.formats.gguf.convert.lazy import Leaf, Load, Symbolic
from bitwright.formats.gguf.convert.run import ConverterRequest
from bitwright.formats.gguf.readout import global_period, is_bidirectional, is_of_backbone
from bitwright.model.graph.meta_model import CAUSAL, IMAGE_TEXT, Config, resolve_config
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.selection import selection_rule
from bitwright.model.graph.settings import MTP_COUNT, count, setting
from bitwright.model.weights.binding import Names
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import NUMBERED, Weight
from bitwright.store.tensors import TORCH_DTYPES

#: SigLIP's pooling head. Language models read the tower's hidden states, and never this.
POOLING_HEAD = re.compile(r"vision_tower\.(vision_model\.)?head\.")

#: The parts of a SigLIP or CLIP tower, which older releases of Transformers put in a module named vision_model.
_TOWER_PARTS = re.compile(r"(?<=vision_tower\.)(?=(embeddings|encoder|pre_layrnorm|post_layernorm)\.)")
#: Substitutions for the families whose tensors Transformers does not save under the names that their makers publish.
_RENAMES = {
    "deepseek_v4": {
        r"^model\.(hc_head\.hc_)": "hc_head_",
        r"^model\.": "",
        "embed_tokens": "embed",
        r"attn\.norm": "attn.kv_norm",
    },
}
#: Families whose language model is just that of their `text_config`, which the converter expects to name its class.
_PLAIN_TEXT = ("idefics3", "smolvlm", "llava")
#: Their routers take a sigmoid whatever the config says, as do those of the families whose selection rule is known.
_SIGMOID = ("minimax_m3_vl", "exaone_moe")
#: For each kind of MLP, the setting that counts the leading layers of that kind.
_LEADING_LAYERS = {"dense": "first_k_dense_replace", "hash_moe": "num_hash_layers"}


class TensorNaming(Enum):
    """Tensors are named as in the source's files, as their makers publish them, or as Transformers' modules are."""

    AS_STORED = auto()
    PUBLISHED = auto()
    IN_MEMORY = auto()


class ExpertStorage(Enum):
    """A checkpoint stores the experts of a layer in one of these ways."""

    AS_STORED = auto()
    #: Each matrix of each expert is a tensor.
    SINGLE = auto()
    #: One stack holds the gate and up projections of all experts, and another their down projections.
    FUSED = auto()
    #: The stacks are fused, and each matrix in them is transposed.
    TRANSPOSED = auto()


class TowerNames(NamedTuple):
    """This is one way to name the towers' tensors that does not depend on how the checkpoint names them."""

    prefix: str
    in_vision_model: bool


@dataclass(frozen=True)
class Spelling:
    """A spelling is one way to name and store a model's tensors in a checkpoint."""

    names: TensorNaming
    experts: ExpertStorage
    towers: TowerNames | None = None


def text_spellings(inventory: Inventory) -> list[Spelling]:
    """Return the spellings to try for a language model, with the source's own first."""
    storages = list(ExpertStorage) if inventory.experts else [ExpertStorage.AS_STORED]
    return [Spelling(names, storage) for names in TensorNaming for storage in storages]


def tower_spellings() -> list[Spelling]:
    """Return the spellings to try for vision and audio towers, with the source's own first."""
    spellings = [Spelling(names, ExpertStorage.AS_STORED) for names in TensorNaming]
    namings = (TensorNaming.PUBLISHED, TensorNaming.IN_MEMORY)
    for in_vision_model, names, prefix in product((True, False), namings, ("", "model.")):
        spellings.append(Spelling(names, ExpertStorage.AS_STORED, TowerNames(prefix, in_vision_model)))
    return spellings


def class_names(inventory: Inventory) -> list[str]:
    """Return the names of Transformers' classes that the model can be converted as, in order of preference."""
    model_type = inventory.graph.model_type
    if inventory.readout:
        backbone = str(MODEL_MAPPING_NAMES.get(model_type))
        is_encoder = is_bidirectional(inventory) or model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        causal = [CAUSAL[model_type]] if model_type in CAUSAL else []
        return [backbone, *causal] if is_encoder else [*causal, backbone]
    text_type = (inventory.config.get("text_config") or {}).get("model_type")
    classes = [known[model_type] for known in (IMAGE_TEXT, CAUSAL) if model_type in known]
    if model_type in _PLAIN_TEXT and text_type in CAUSAL:
        classes.append(CAUSAL[text_type])
    return classes


def converter_config(inventory: Inventory, request: ConverterRequest) -> Config:
    """Return the config.json to show to the converter."""
    config = plain_config(inventory)
    if inventory.readout:  # The converter is to see a backbone.
        config = {key: value for key, value in config.items() if key not in ("architectures", "id2label", "label2id")}
    config["architectures"] = config.get("architectures") or list(request.classes[:1])
    for section in (config, config.get("text_config") or {}):
        if not request.mtp:
            section |= {key: 0 for key in MTP_COUNT if section.get(key)}
        section["tie_word_embeddings"] = inventory.tied
    text = config.get("text_config") or config
    text |= {key: value for key, value in _implied_settings(inventory).items() if text.get(key) is None}
    return config


def _implied_settings(inventory: Inventory) -> Config:
    """Return the settings that the converter looks for, and that Transformers only implies or states otherwise."""
    config = inventory.config
    family = inventory.graph.model_type.removesuffix("_text")
    implied: Config = {}

    rule = selection_rule(config)
    if family in _SIGMOID or (rule.known and rule.scoring == "sigmoid"):
        implied["scoring_func"] = "sigmoid"

    rotary_share = (setting(config, "rope_parameters") or {}).get("partial_rotary_factor", 1.0)
    if family in ("gpt_neox", "cohere2"):
        implied["rotary_pct"] = rotary_share
    if family == "minimax_m2":
        implied["rotary_dim"] = int(rotary_share * (count(config, "head_dim") or 0))

    if family == "modernbert":
        resolved = resolve_config(config)
        implied["layer_norm_eps"] = resolved.norm_eps
        implied["global_attn_every_n_layers"] = global_period(resolved.layer_types)

    mlp_types = setting(config, "mlp_layer_types") or ()
    for mlp_type, key in _LEADING_LAYERS.items():
        if leading := list(takewhile(mlp_type.__eq__, mlp_types)):
            implied[key] = len(leading)
    return implied


def traced_dtype(weight: Weight) -> torch.dtype:
    """Return the dtype in which the converter sees a weight, which is float32 for every float."""
    dtype = TORCH_DTYPES[weight.dtype]
    return torch.float32 if dtype.is_floating_point else dtype


def symbolic_checkpoint(
    inventory: Inventory, request: ConverterRequest, spelling: Spelling, load: Load
) -> dict[str, Tensor]:
    """Return the model's tensors by name in one spelling, each as a symbolic tensor over the inventory's weights."""

    def symbolic(weight: Weight) -> Tensor:
        return Symbolic(Leaf(weight.shape, weight.name), traced_dtype(weight), load)

    tensors: dict[str, Tensor] = {}
    saved_names = Names(inventory.graph) if spelling.towers else None
    for weight in inventory.weights.values():
        if saved_names and spelling.towers and weight.role in TOWERS:
            name = weight.name if spelling.names is TensorNaming.IN_MEMORY else saved_names.published(weight.name)
            if not POOLING_HEAD.search(name):
                tensors[_tower_name(name, spelling.towers)] = symbolic(weight)
        elif request.towers and weight.name == inventory.graph.embedding and _has_pixtral(inventory):
            # Its projector needs one row of the embedding, which the converter drops under a name with language_model.
            tensors["model.embed_tokens.weight"] = symbolic(weight)
        elif weight.stacked:
            group = inventory.filling[weight.fills[0]]
            if weight is group[0] and not request.towers:
                tensors |= _expert_tensors(inventory, group, [symbolic(member) for member in group], spelling)
        elif _is_shown(weight, request) and is_of_backbone(inventory, weight):
            name = weight.sources[0] if spelling.names is TensorNaming.AS_STORED else _module_name(weight, spelling)
            tensors[name] = symbolic(weight)

    if spelling.names is not TensorNaming.AS_STORED:
        for pattern, replacement in _RENAMES.get(inventory.graph.model_type, {}).items():
            tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _is_shown(weight: Weight, request: ConverterRequest) -> bool:
    if weight.role is Role.MTP:
        return request.mtp
    return request.towers or weight.role not in TOWERS


def _module_name(weight: Weight, spelling: Spelling) -> str:
    if spelling.names is TensorNaming.IN_MEMORY:
        return weight.name
    return weight.published or weight.name


def _has_pixtral(inventory: Inventory) -> bool:
    return (inventory.config.get("vision_config") or {}).get("model_type") == "pixtral"


def _tower_name(name: str, names: TowerNames) -> str:
    name = name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
    if names.in_vision_model:
        name = _TOWER_PARTS.sub("vision_model.", name)
    return names.prefix + name


def _expert_tensors(
    inventory: Inventory, group: list[Weight], stacks: list[Tensor], spelling: Spelling
) -> dict[str, Tensor]:
    """Return the tensors for a `group` of one layer's expert weights: either gate and up, or down alone.

    `stacks` has a tensor of [experts, out, in] for each weight of the group.
    """
    if spelling.experts is ExpertStorage.AS_STORED:
        return _experts_as_stored(group, stacks)
    first = group[0]
    parent = _module_name(first, spelling).removesuffix(f".{first.part}.weight")
    if spelling.experts is ExpertStorage.SINGLE:
        tensors = {}
        for weight, stack in zip(group, stacks, strict=True):
            part = NUMBERED[weight.part] if inventory.numbered_experts else weight.part
            for expert, matrix in enumerate(stack.unbind()):
                tensors[f"{parent}.{expert}.{part}.weight"] = matrix
        return tensors
    part = "gate_up_proj" if len(group) > 1 else first.part
    interleaved = inventory.graph.experts[first.layer or 0].interleaved
    transposed = spelling.experts is ExpertStorage.TRANSPOSED
    return {f"{parent}.{part}": _fuse(stacks, interleaved=interleaved, transposed=transposed)}


def _experts_as_stored(group: list[Weight], stacks: list[Tensor]) -> dict[str, Tensor]:
    first = group[0]
    pairs = list(zip(group, stacks, strict=True))
    if len(first.sources) > 1:  # Each expert has its own tensors.
        tensors: dict[str, Tensor] = {}
        for weight, stack in pairs:
            tensors.update(zip(weight.sources, stack.unbind(), strict=True))
        return tensors
    if first.sources != group[-1].sources:  # Gate and up have a stack each.
        return {weight.sources[0]: stack.mT if weight.transposed else stack for weight, stack in pairs}
    return {first.sources[0]: _fuse(stacks, interleaved=first.row_step > 1, transposed=first.transposed)}


def _fuse(stacks: list[Tensor], *, interleaved: bool, transposed: bool) -> Tensor:
    """Join stacks of [experts, out, in] along their rows, either in alternation or one after the other."""
    if len(stacks) == 1:
        fused = stacks[0]
    elif interleaved:
        fused = torch.stack(stacks, 2).flatten(1, 2)
    else:
        fused = torch.cat(stacks, 1)
    return fused.mT if transposed else fused
