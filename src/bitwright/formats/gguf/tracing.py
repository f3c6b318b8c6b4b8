"""Show a model to llama.cpp's converter as the checkpoint that it expects, and learn its layout from what it does."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.formats.format import plain_config
from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.converter import Conversion, ConverterError, FinalError, Request, convert
from bitwright.formats.gguf.expressions import Leaf
from bitwright.formats.gguf.implied import implied_settings
from bitwright.formats.gguf.layout import Layout, Stored
from bitwright.formats.gguf.symbolic import Symbolic
from bitwright.model.inventory import Inventory
from bitwright.model.names import Names as CheckpointNames
from bitwright.model.roles import TOWERS, Role
from bitwright.model.settings import MTP_COUNT
from bitwright.model.skeleton import CAUSAL, SEEING
from bitwright.model.weight import NUMBERED, Weight
from bitwright.model.weights import Weights
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.store.side_files import copy_side_files
from bitwright.store.tensors import TORCH_DTYPES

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


class Names(Enum):
    AS_STORED = auto()
    PUBLISHED = auto()
    IN_MEMORY = auto()


class Experts(Enum):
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
    names: Names
    experts: Experts
    towers: TowerNames | None = None


@dataclass(frozen=True)
class Trace:
    layout: Layout
    fields: dict[str, Field]
    request: Request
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

    def trace(self, request: Request, spelling: Spelling | None = None) -> Trace:
        """In the first spelling that the converter gets right."""
        failures = []
        kinds = list(Experts) if self.inventory.experts else [Experts.AS_STORED]
        for own in [spelling] if spelling else [Spelling(names, kind) for names in Names for kind in kinds]:
            try:
                return self._trace(request, own)
            except FinalError:
                raise
            except ConverterError as error:
                failures.append(error)
        raise failures[0]

    def trace_towers(self, request: Request) -> Trace:
        """Trace in the spelling in which the converter keeps the most, since it skips unknown names without a word."""
        spellings = [Spelling(names, Experts.AS_STORED) for names in Names]
        choices = product((True, False), (Names.PUBLISHED, Names.IN_MEMORY), ("", "model."))
        spellings += [
            Spelling(names, Experts.AS_STORED, TowerNames(prefix, nested)) for nested, names, prefix in choices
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

    def _trace(self, request: Request, spelling: Spelling) -> Trace:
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
        trace = Trace(_layout(inventory, converted, request), converted.fields, request, spelling, frozenset(read))
        (_check_towers if request.towers else _check)(inventory, trace)
        return trace

    @contextmanager
    def _folder(self, request: Request, classes: list[str]) -> Iterator[Path]:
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
    inventory: Inventory, request: Request, spelling: Spelling, load: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}

    def symbolic(weight: Weight) -> Tensor:
        return Symbolic(Leaf(weight.shape, weight.name), _dtype(weight), load)

    saved_names = CheckpointNames(inventory.graph) if spelling.towers else None
    for weight in inventory.weights.values():
        if saved_names and spelling.towers and weight.role in TOWERS:
            name = weight.name if spelling.names is Names.IN_MEMORY else saved_names.published(weight.name)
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
            tensors[weight.sources[0] if spelling.names is Names.AS_STORED else _name(weight, spelling)] = symbolic(
                weight
            )
    if spelling.names is not Names.AS_STORED:
        for pattern, replacement in _RESPELLED.get(inventory.graph.model_type, {}).items():
            tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _name(weight: Weight, spelling: Spelling) -> str:
    return weight.name if spelling.names is Names.IN_MEMORY else weight.published or weight.name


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
    if kind is Experts.SINGLE:
        return {
            f"{parent}.{i}.{names[weight.part] if inventory.numbered_experts else weight.part}.weight": own
            for weight, stack in pairs
            for i, own in enumerate(stack.unbind())
        }
    if kind is Experts.AS_STORED and len(first.sources) > 1:
        return {name: own for weight, stack in pairs for name, own in zip(weight.sources, stack.unbind(), strict=True)}
    if kind is Experts.AS_STORED and first.sources != group[-1].sources:
        return {weight.sources[0]: stack.mT if weight.transposed else stack for weight, stack in pairs}
    if kind is Experts.AS_STORED:
        name, interleaved, transposed = first.sources[0], first.row_step > 1, first.transposed
    else:
        name, transposed = f"{parent}.{'gate_up_proj' if len(group) > 1 else first.part}", kind is Experts.TRANSPOSED
    fused = stacks[0]
    if len(stacks) > 1:
        fused = torch.stack(stacks, 2).flatten(1, 2) if interleaved else torch.cat(stacks, 1)
    return {name: fused.mT if transposed else fused}


def _layout(inventory: Inventory, converted: Conversion, request: Request) -> Layout:
    tensors = {
        name: Stored.of(name, node, None if kind in (request.kind, "Q8_0") else kind, inventory.weights)
        for name, (node, kind) in converted.tensors.items()
    }
    return Layout(converted.architecture, tensors)


def _check(inventory: Inventory, trace: Trace) -> None:
    """In a spelling that it does not expect, the converter may skip tensors or scramble experts without a word."""
    layout = trace.layout
    for name, weight in inventory.weights.items():
        if weight.quantizable and not layout.holds(name) and inventory.graph.used.intersection(weight.fills):
            raise ConverterError(f"it leaves out {weight.sources[0]}")
        places = layout.places.get(name, []) if weight.stacked else None
        if places is not None and (name in layout.computed or len(places) != 1 or places[0].part.columns is not None):
            raise ConverterError(f"it does not keep the rows of {weight.sources[0]} whole")


def _lost_towers(inventory: Inventory, trace: Trace) -> list[Weight]:
    towers = (w for w in inventory.weights.values() if w.role in TOWERS and not _POOLING_HEAD.search(w.name))
    return [weight for weight in towers if not trace.layout.holds(weight.name)]


def _check_towers(inventory: Inventory, trace: Trace) -> None:
    """It rightly leaves out a few, such as layers after the one that is read."""
    towers = [weight for weight in inventory.weights.values() if weight.role in TOWERS]
    lost = _lost_towers(inventory, trace)
    if 2 * sum(weight.parameters for weight in lost) > sum(weight.parameters for weight in towers):
        raise ConverterError(f"it leaves out most of them, such as {lost[0].sources[0]}")
