"""Show a model to llama.cpp's converter as the checkpoint that it expects, and learn its layout from what it does."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import product, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.formats.base import plain_config
from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.convert.layout import Layout, Stored
from bitwright.formats.gguf.convert.lazy import Leaf, Symbolic
from bitwright.formats.gguf.convert.run import ConverterError, ConverterRequest, ConverterRun, FinalError, convert
from bitwright.model.graph.meta_model import CAUSAL, SEEING, Config
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.selection import selection_rule
from bitwright.model.graph.settings import MTP_COUNT, count, setting
from bitwright.model.weights.binding import Names
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import NUMBERED, Weight
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.store.side_files import copy_side_files
from bitwright.store.tensors import TORCH_DTYPES

#: Their routers take a sigmoid whatever the config says, as do those of the families whose selection rule is known.
_SIGMOID = ("minimax_m3_vl", "exaone_moe")


def implied_settings(inventory: Inventory) -> Config:
    config, found = inventory.config, dict[str, object]()
    family, rule = inventory.graph.model_type.removesuffix("_text"), selection_rule(config)
    if family in _SIGMOID or (rule.known and rule.scoring == "sigmoid"):
        found["scoring_func"] = "sigmoid"
    share = (setting(config, "rope_parameters") or {}).get("partial_rotary_factor", 1.0)
    if family in ("gpt_neox", "cohere2"):
        found["rotary_pct"] = share
    if family == "minimax_m2":
        found["rotary_dim"] = int(share * (count(config, "head_dim") or 0))
    if kinds := setting(config, "mlp_layer_types"):
        for kind, key in (("dense", "first_k_dense_replace"), ("hash_moe", "num_hash_layers")):
            found |= {key: leading} if (leading := len(list(takewhile(kind.__eq__, kinds)))) else {}
    return found


#: Where Transformers does not save tensors under the names that their makers publish.
_RESPELLED = {
    "deepseek_v4": {r"^model\.(hc_head\.hc_)": "hc_head_", r"^model\.": "", "embed_tokens": "embed"}
    | {r"attn\.norm": "attn.kv_norm"},
}
#: Families whose language model is just that of their `text_config`, which the converter expects to name its class.
_PLAIN_TEXT = ("idefics3", "smolvlm", "llava")
#: The parts of a SigLIP or CLIP tower, which older releases of Transformers put in a module named vision_model.
_TOWER_PARTS = re.compile(r"(?<=vision_tower\.)(?=(embeddings|encoder|pre_layrnorm|post_layernorm)\.)")
#: SigLIP's pooling head. Language models read the tower's hidden states, and never this.
_POOLING_HEAD = re.compile(r"vision_tower\.(vision_model\.)?head\.")


class TensorNaming(Enum):
    AS_STORED = auto()
    PUBLISHED = auto()
    IN_MEMORY = auto()


class ExpertStorage(Enum):
    """How a checkpoint stores them. The converter takes only what each family's makers publish."""

    AS_STORED = auto()
    SINGLE = auto()
    FUSED = auto()
    TRANSPOSED = auto()


class TowerNames(NamedTuple):
    """One way to name the towers' tensors that does not depend on how the checkpoint names them."""

    prefix: str
    in_vision_model: bool


@dataclass(frozen=True)
class Spelling:
    names: TensorNaming
    experts: ExpertStorage
    towers: TowerNames | None = None


@dataclass(frozen=True)
class ConverterTrace:
    layout: Layout
    fields: dict[str, Field]
    request: ConverterRequest
    spelling: Spelling
    #: Weights whose values the converter read, as it does to put them in the metadata.
    read: frozenset[str]


@dataclass(frozen=True)
class Tracer:
    inventory: Inventory
    checkout: Path
    #: Without these, the converter sees ones for values and no tokenizer. That is enough for the layout.
    weights: Weights | None = None
    side_files: Checkpoint | None = None

    def trace(self, request: ConverterRequest, spelling: Spelling | None = None) -> ConverterTrace:
        """In the first spelling that the converter gets right."""
        failures = []
        kinds = list(ExpertStorage) if self.inventory.experts else [ExpertStorage.AS_STORED]
        for own in [spelling] if spelling else [Spelling(names, kind) for names in TensorNaming for kind in kinds]:
            try:
                return self._trace(request, own)
            except FinalError:
                raise
            except ConverterError as error:
                failures.append(error)
        raise failures[0]

    def trace_towers(self, request: ConverterRequest) -> ConverterTrace:
        """Trace in the spelling in which the converter keeps the most, since it skips unknown names without a word."""
        spellings = [Spelling(names, ExpertStorage.AS_STORED) for names in TensorNaming]
        choices = product((True, False), (TensorNaming.PUBLISHED, TensorNaming.IN_MEMORY), ("", "model."))
        spellings += [
            Spelling(names, ExpertStorage.AS_STORED, TowerNames(prefix, nested)) for nested, names, prefix in choices
        ]
        traces, failures = [], []
        for spelling in spellings:
            try:
                traces.append(self._trace(request, spelling))
            except FinalError:
                raise
            except ConverterError as error:
                failures.append(error)
            if traces and not _lost_towers(self.inventory, traces[-1]):
                break
        if not traces:  # a failure that is not about names comes from the spelling that got furthest
            raise next((error for error in failures if not re.search("map tensor|leaves out", str(error))), failures[0])
        return min(traces, key=lambda trace: len(_lost_towers(self.inventory, trace)))

    def _trace(self, request: ConverterRequest, spelling: Spelling) -> ConverterTrace:
        inventory, read = self.inventory, set[str]()

        def load(name: str) -> Tensor:
            read.add(name)
            weight = inventory.weights[name]
            return (
                self.weights.load(weight) if self.weights else torch.ones((), dtype=_dtype(weight)).expand(weight.shape)
            )

        kinds = inventory.graph.model_type, (inventory.config.get("text_config") or {}).get("model_type")
        classes = [known[kind] for kind in kinds[:1] for known in (SEEING, CAUSAL) if kind in known]
        classes += [CAUSAL[kinds[1]]] if kinds[0] in _PLAIN_TEXT and kinds[1] in CAUSAL else []
        with self._folder(request, classes) as folder:
            tensors = _checkpoint(inventory, request, spelling, load)
            converted = convert(self.checkout, folder, tensors, replace(request, classes=classes))
        trace = ConverterTrace(
            _layout(inventory, converted, request), converted.fields, request, spelling, frozenset(read)
        )
        (_check_towers if request.towers else _check)(inventory, trace)
        return trace

    @contextmanager
    def _folder(self, request: ConverterRequest, classes: list[str]) -> Iterator[Path]:
        config = plain_config(self.inventory)
        config["architectures"] = config.get("architectures") or classes[:1]
        for place in (config, config.get("text_config") or {}):
            place |= {key: 0 for key in MTP_COUNT if place.get(key) and not request.mtp}
            place["tie_word_embeddings"] = self.inventory.tied
        text = config.get("text_config") or config
        text |= {key: value for key, value in implied_settings(self.inventory).items() if text.get(key) is None}
        with TemporaryDirectory(prefix="bitwright-") as location:
            folder = Path(location)
            if self.side_files:
                copy_side_files(self.side_files, folder)
            else:  # from which Gemma's converter counts the rows to keep
                vocabulary = {"model": {"vocab": [0] * self.inventory.vocabulary}, "added_tokens": []}
                (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
            (folder / CONFIG).write_text(json.dumps(config))
            for file in folder.glob("*config*.json"):
                with suppress(ValueError):  # then the converter cannot read it either
                    file.write_text(json.dumps(json.loads(file.read_bytes(), object_hook=_without_code)))
            yield folder


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Transformers then uses its own classes, whatever the converter trusts."""
    return {key: value for key, value in settings.items() if key != "auto_map"}


def _dtype(weight: Weight) -> torch.dtype:
    return torch.float32 if TORCH_DTYPES[weight.dtype].is_floating_point else TORCH_DTYPES[weight.dtype]


def _checkpoint(
    inventory: Inventory, request: ConverterRequest, spelling: Spelling, load: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}

    def symbolic(weight: Weight) -> Tensor:
        return Symbolic(Leaf(weight.shape, weight.name), _dtype(weight), load)

    saved_names = Names(inventory.graph) if spelling.towers else None
    for weight in inventory.weights.values():
        if saved_names and spelling.towers and weight.role in TOWERS:
            name = weight.name if spelling.names is TensorNaming.IN_MEMORY else saved_names.published(weight.name)
            if not _POOLING_HEAD.search(name):
                tensors[_tower_name(name, spelling.towers)] = symbolic(weight)
        elif request.towers and weight.name == inventory.graph.embedding and _has_pixtral(inventory):
            # Its projector needs one row of this table, which the converter drops under a name with language_model.
            tensors["model.embed_tokens.weight"] = symbolic(weight)
        elif weight.stacked:
            group = inventory.filling[weight.fills[0]]
            if weight is group[0] and not request.towers:
                tensors |= _experts(inventory, group, list(map(symbolic, group)), spelling)
        elif request.mtp if weight.role is Role.MTP else request.towers or weight.role not in TOWERS:
            tensors[weight.sources[0] if spelling.names is TensorNaming.AS_STORED else _name(weight, spelling)] = (
                symbolic(weight)
            )
    if spelling.names is not TensorNaming.AS_STORED:
        for pattern, replacement in _RESPELLED.get(inventory.graph.model_type, {}).items():
            tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _name(weight: Weight, spelling: Spelling) -> str:
    return weight.name if spelling.names is TensorNaming.IN_MEMORY else weight.published or weight.name


def _has_pixtral(inventory: Inventory) -> bool:
    return (inventory.config.get("vision_config") or {}).get("model_type") == "pixtral"


def _tower_name(name: str, names: TowerNames) -> str:
    bare = name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
    return names.prefix + (_TOWER_PARTS.sub("vision_model.", bare) if names.in_vision_model else bare)


def _experts(inventory: Inventory, group: list[Weight], stacks: list[Tensor], spelling: Spelling) -> dict[str, Tensor]:
    """Gate and up, or down."""
    first, kind = group[0], spelling.experts
    pairs, interleaved = list(zip(group, stacks, strict=True)), inventory.graph.experts[first.layer or 0].interleaved
    parent, names = _name(first, spelling).removesuffix(f".{first.part}.weight"), NUMBERED
    if kind is ExpertStorage.SINGLE:
        return {
            f"{parent}.{i}.{names[weight.part] if inventory.numbered_experts else weight.part}.weight": own
            for weight, stack in pairs
            for i, own in enumerate(stack.unbind())
        }
    if kind is ExpertStorage.AS_STORED and len(first.sources) > 1:
        return {name: own for weight, stack in pairs for name, own in zip(weight.sources, stack.unbind(), strict=True)}
    if kind is ExpertStorage.AS_STORED and first.sources != group[-1].sources:
        return {weight.sources[0]: stack.mT if weight.transposed else stack for weight, stack in pairs}
    if kind is ExpertStorage.AS_STORED:
        name, interleaved, transposed = first.sources[0], first.row_step > 1, first.transposed
    else:
        name, transposed = (
            f"{parent}.{'gate_up_proj' if len(group) > 1 else first.part}",
            kind is ExpertStorage.TRANSPOSED,
        )
    fused = stacks[0]
    if len(stacks) > 1:
        fused = torch.stack(stacks, 2).flatten(1, 2) if interleaved else torch.cat(stacks, 1)
    return {name: fused.mT if transposed else fused}


def _layout(inventory: Inventory, converted: ConverterRun, request: ConverterRequest) -> Layout:
    tensors = {
        name: Stored.of(name, node, None if kind in (request.kind, "Q8_0") else kind, inventory.weights)
        for name, (node, kind) in converted.tensors.items()
    }
    return Layout(converted.architecture, tensors)


def _check(inventory: Inventory, trace: ConverterTrace) -> None:
    """In a spelling that it does not expect, the converter may skip tensors or scramble experts without a word."""
    layout = trace.layout
    for name, weight in inventory.weights.items():
        if weight.quantizable and not layout.holds(name) and inventory.graph.used.intersection(weight.fills):
            raise ConverterError(f"it leaves out {weight.sources[0]}")
        places = layout.places.get(name, []) if weight.stacked else None
        if places is not None and (name in layout.computed or len(places) != 1 or places[0].part.columns is not None):
            raise ConverterError(f"it does not keep the rows of {weight.sources[0]} whole")


def _lost_towers(inventory: Inventory, trace: ConverterTrace) -> list[Weight]:
    towers = (w for w in inventory.weights.values() if w.role in TOWERS and not _POOLING_HEAD.search(w.name))
    return [weight for weight in towers if not trace.layout.holds(weight.name)]


def _check_towers(inventory: Inventory, trace: ConverterTrace) -> None:
    """It rightly leaves out a few, such as layers after the one that is read."""
    towers = [weight for weight in inventory.weights.values() if weight.role in TOWERS]
    lost = _lost_towers(inventory, trace)
    if 2 * sum(weight.parameters for weight in lost) > sum(weight.parameters for weight in towers):
        raise ConverterError(f"it leaves out most of them, such as {lost[0].sources[0]}")
