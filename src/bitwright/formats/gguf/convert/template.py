"""Where a GGUF's layout and metadata come from: Bitwright itself, llama.cpp's converter, or a float GGUF."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gguf import GGUFValueType, GGUFWriter, TokenType

from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.gguf.checkout import find_checkout
from bitwright.formats.gguf.container import Field, GgufModel, GgufTensor, open_either
from bitwright.formats.gguf.convert.builtin import (
    ARCHITECTURES,
    add_settings,
    check_describable,
    gguf_name,
    named_layout,
    rope_divisors,
)
from bitwright.formats.gguf.convert.donor import holds_values, other_settings, public_settings_of, vocabulary_of
from bitwright.formats.gguf.convert.layout import Layout, Stored
from bitwright.formats.gguf.convert.lazy import Constant, Leaf, weights_of
from bitwright.formats.gguf.convert.run import ConverterError, ConverterRequest
from bitwright.formats.gguf.convert.trace import ConverterTrace, Tracer
from bitwright.formats.gguf.drafter import drafting_tensors, without_drafter
from bitwright.formats.gguf.read import GgufTensors, layout_in, on_disk
from bitwright.formats.gguf.releases import crashes_on, for_released
from bitwright.formats.gguf.tokenizer.check import copied_differences, differences
from bitwright.formats.gguf.tokenizer.special import STOP_KEYS, Vocabulary
from bitwright.formats.gguf.tokenizer.write import VOCABULARY, add_chat_templates, add_vocabulary, completed, stop_ids
from bitwright.formats.read.model import Artifact
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.text.tokenizer import Tokenizer

_SAME = 0.01  # a float copy differs from its source by no more than a cast
_INSTEAD = "Name a newer llama.cpp with --llama-cpp or a float GGUF with --metadata-from, or use another format"


class Template(ABC):
    layout: Layout
    #: Weights whose values are in the metadata.
    read: frozenset[str] = frozenset()

    def __init__(self, target: Format) -> None:
        self.target, self.inventory = target, target.inventory
        #: The tokenizer's metadata, unless Bitwright's own writer gives it.
        self.vocabulary: dict[str, Field] = {}
        #: Tensors that are taken from a float GGUF as they are.
        self.copied: dict[str, GgufTensor] = {}

    def attach(self, weights: Weights) -> None:  # noqa: B027
        """Take what needs the model's values and side files."""

    @abstractmethod
    def check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        """Notices on the vocabulary. Refuses one that cannot be written."""

    @abstractmethod
    def add_settings(self, writer: GGUFWriter) -> None: ...

    def metadata(self) -> dict[str, Any]:
        """Return the values that `add_settings` writes, by key."""
        writer = GGUFWriter(None, self.layout.architecture)
        self.add_settings(writer)
        return {key: field.value for key, field in writer.kv_data[0].items()}

    def add_vocabulary(self, writer: GGUFWriter, tokenizer: Callable[[], Tokenizer]) -> None:
        if self.vocabulary:
            add_fields(writer, self.vocabulary)
        else:
            add_vocabulary(writer, tokenizer(), self.inventory.vocabulary)

    def _adopt_vocabulary(self, fields: Mapping[str, Field], tokenizer: Tokenizer) -> list[str]:
        self.vocabulary = completed(fields, tokenizer, self.inventory.vocabulary)
        if self.vocabulary:
            return list(copied_differences(self.vocabulary, tokenizer, "llama.cpp's converter"))
        return differences(tokenizer)


def description_of(target: Format) -> Template:
    if target.options.metadata_from is not None:
        return FromFloatGguf(target, target.options.metadata_from)
    return BuiltIn(target) if target.graph.model_type in ARCHITECTURES else FromConverter(target)


class BuiltIn(Template):
    def __init__(self, target: Format) -> None:
        super().__init__(target)
        check_describable(target)
        self.layout = named_layout(self.inventory, ARCHITECTURES[target.graph.model_type])
        for name, divisors in rope_divisors(target).items():
            self.layout.tensors[name] = Stored(name, (len(divisors),), Constant((len(divisors),), divisors), "F32")
        for name, weight in self.inventory.weights.items():
            if weight.role is not Role.MTP and not self.layout.holds(name):
                raise target.refuse(f"llama.cpp has no place for {name}", "Use --to mlx")

    def check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        loaded = tokenizer()
        try:
            return differences(loaded)
        except BitwrightError:
            fields: dict[str, Field] = {}
            with suppress(BitwrightError, ConverterError):  # then the first error stands
                fields = tracer_of(self.target, weights).trace(ConverterRequest(vocabulary=True)).fields
            return self._adopt_vocabulary(fields, loaded)

    def add_settings(self, writer: GGUFWriter) -> None:
        add_settings(writer, self.target)


class FromConverter(Template):
    def __init__(self, target: Format) -> None:
        super().__init__(target)
        self._trace = self._first_trace()
        self.layout, self.read = self._trace.layout, self._trace.read
        if reason := crashes_on(self.layout.architecture, self._trace.fields):
            raise target.refuse(reason, "Use --to mlx")
        used = {name for name, w in self.inventory.weights.items() if target.graph.used.intersection(w.fills)}
        if lost := sorted(name for name in used - self.read if not self.layout.holds(name)):
            reason = f"llama.cpp's converter leaves out {len(lost)} of the tensors that it uses, such as {lost[0]}"
            raise target.refuse(reason, "Name a newer llama.cpp with --llama-cpp, or use --to autoround")

    def _first_trace(self) -> ConverterTrace:
        tracer = tracer_of(self.target)
        if predicting := [name for name, weight in self.inventory.weights.items() if weight.role is Role.MTP]:
            with suppress(ConverterError):  # the model runs without them
                if any(map((trace := tracer.trace(ConverterRequest(mtp=True))).layout.holds, predicting)):
                    return trace
        try:
            return tracer.trace(ConverterRequest())
        except ConverterError as error:
            raise self.target.refuse(f"llama.cpp's converter fails ({error})", _INSTEAD) from error

    def attach(self, weights: Weights) -> None:
        """Matrices keep their places, which the plan counts on."""
        request = replace(self._trace.request, vocabulary=isinstance(weights.source, Artifact))
        try:
            self._trace = tracer_of(self.target, weights).trace(request, self._trace.spelling)
        except ConverterError as error:
            raise self.target.refuse(f"llama.cpp's converter fails ({error})", _INSTEAD) from error
        planned, found = (
            {name: None if own.parts else own.shape for name, own in layout.tensors.items()}
            for layout in (self.layout, self._trace.layout)
        )
        if planned != found:
            raise self.target.refuse("its tensors in llama.cpp depend on more than config.json", _INSTEAD)
        computed = {name: own for name, own in self._trace.layout.tensors.items() if not own.parts}
        self.layout = Layout(self.layout.architecture, self.layout.tensors | computed)

    def check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        return self._adopt_vocabulary(self._trace.fields, tokenizer())

    def add_settings(self, writer: GGUFWriter) -> None:
        fields = for_released(self.layout.architecture, self._trace.fields)
        labels = [key for key in fields if key.startswith("general.") and not key.startswith("general.sampling.")]
        add_fields(writer, {k: own for k, own in fields.items() if k not in labels and not k.startswith(VOCABULARY)})


class FromFloatGguf(Template):
    """A float GGUF gives the metadata and the layout. Tensors are copied from it only where the layout is unknown."""

    def __init__(self, target: Format, location: str) -> None:
        super().__init__(target)
        if not isinstance(donor := open_either(location), GgufModel):
            raise BitwrightError(f"{location} is not a GGUF file. Make one in float with llama.cpp's converter.")
        self.donor, self._location = on_disk(donor), location
        self._found = layout_in(self.donor, self.inventory, target.options.llama_cpp)
        known = {name: stored for name, stored in self._found.tensors.items() if weights_of(stored.node)}
        self.layout = Layout(donor.architecture, self._selection_biases() | known)
        self.copied = {name: tensor for name, tensor in donor.tensors.items() if name not in self.layout.tensors}
        self._settings = public_settings_of(self.donor)
        if target.options.drop_mtp and self.donor.get(".nextn_predict_layers"):
            self._drop_drafter()
        self.vocabulary = vocabulary_of(self.donor)
        if refitted := [weight for weight in self._unplaced() if weight.role in target.options.refit_roles]:
            raise BitwrightError(
                f"--refit changes {refitted[0].name}, which would be copied from {location} as it is there. Drop "
                "--refit, or name a llama.cpp that converts this model with --llama-cpp."
            )
        if setting := next(other_settings(self.donor, target.architecture), None):
            raise BitwrightError(f"{location} is of another model: {setting}. Convert it from this model.")

    def _selection_biases(self) -> dict[str, Stored]:
        """The job may centre these, and every converter writes them as they are, under one name."""
        found = {}
        for weight in self.inventory.weights.values():
            name = (
                gguf_name(self.inventory, self.donor.architecture, weight)
                if weight.role is Role.SELECTION_BIAS
                else None
            )
            if name and name in self.donor.tensors and self.donor.tensors[name].shape == weight.shape:
                found[name] = Stored(name, weight.shape, Leaf(weight.shape, weight.name), "F32")
        return found

    def _drop_drafter(self) -> None:
        for name in drafting_tensors(self.copied, self.inventory.layers):
            del self.copied[name]
        kept = without_drafter(self.donor.architecture, {key: field.value for key, field in self._settings.items()})
        self._settings = {key: self._settings[key]._replace(value=value) for key, value in kept.items()}

    def _unplaced(self) -> list[Weight]:
        """Return the weights that the model uses and the output can have only as copies of the donor's tensors."""
        used = self.inventory.graph.used
        text = (w for w in self.inventory.weights.values() if w.role not in TOWERS and used.intersection(w.fills))
        return [weight for weight in text if not self.layout.holds(weight.name)]

    def check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        stored = GgufTensors(self.donor, self.inventory, self._found, weights)
        for name in self.layout.places:
            if stored.distance(self.inventory.weights[name]) > _SAME:
                raise BitwrightError(f"{self._location} has other values for {name}. Convert it from this model.")
        for weight in self._unplaced():
            self._check_copy(weight, weights)
        try:
            loaded = tokenizer()
        except BitwrightError:
            return ["The vocabulary is that of the GGUF that gives the metadata. The source has none to check it by."]
        return self._follow_tokenizer(loaded)

    def _check_copy(self, weight: Weight, weights: Weights) -> None:
        """Refuse a donor whose tensor for a weight is not the source's."""
        block = () if weight.layer is None else ("blk", str(weight.layer))
        names = [
            name
            for name, tensor in self.copied.items()
            if math.prod(tensor.shape) == weight.parameters
            and (tuple(name.split(".")[:2]) if name.startswith("blk.") else ()) == block
        ]
        remedy = "or name a llama.cpp that converts it with --llama-cpp"
        if names and not holds_values(self.donor, names, weights.load(weight)):
            raise BitwrightError(
                f"{self._location} has other values for {weight.name}. Convert it from this model, {remedy}."
            )
        if not names and isinstance(weights.source, Artifact) and weights.source.checkpoint.adapter:
            raise BitwrightError(
                f"The adapter may change {weight.name}, which would be copied from {self._location} as it is there. "
                f"Merge the adapter first with `bitwright convert --to float` and convert that model, {remedy}."
            )

    def _follow_tokenizer(self, tokenizer: Tokenizer) -> list[str]:
        """Give the output the source's tokens, stop tokens and chat templates, and return what still differs."""
        tokens = Vocabulary(self.vocabulary).tokens
        if tokens:
            stop_keys = [f"{VOCABULARY}ggml.{kind}_token_id" for kind in STOP_KEYS]
            if stops := stop_ids(tokenizer):
                self.vocabulary = {key: field for key, field in self.vocabulary.items() if key not in stop_keys}
                for key, index in zip(stop_keys, stops, strict=False):
                    self.vocabulary[key] = Field(int(GGUFValueType.UINT32), index)
            self.vocabulary = completed(self.vocabulary, tokenizer, len(tokens))
            if not self.vocabulary:
                return self._own_vocabulary_differences(tokenizer)
            self._rename_added_tokens(tokenizer)
        if tokenizer.backend.chat_template:
            self._replace_templates(tokenizer)
        return list(copied_differences(self.vocabulary, tokenizer, "The GGUF that gives the metadata"))

    def _own_vocabulary_differences(self, tokenizer: Tokenizer) -> list[str]:
        try:
            return differences(tokenizer)
        except BitwrightError as error:
            raise BitwrightError(
                f"{self._location} has another vocabulary than the source. Convert it from this model."
            ) from error

    def _rename_added_tokens(self, tokenizer: Tokenizer) -> None:
        """A fine-tune may give a reserved or unused token a name, such as one that its chat template prints."""
        tokens_key, kinds_key = (f"{VOCABULARY}ggml.{key}" for key in ("tokens", "token_type"))
        tokens = list(self.vocabulary[tokens_key].value)
        kinds = list(self.vocabulary[kinds_key].value) if kinds_key in self.vocabulary else None
        for token, index in tokenizer.added.items():
            # Converters spell SentencePiece's space in an added token as a plain one.
            if index < len(tokens) and tokens[index] not in (token, token.replace("▁", " ")):
                tokens[index] = token
                if kinds:
                    special = tokenizer.backend.added_tokens_decoder[index].special
                    kinds[index] = int(TokenType.CONTROL if special else TokenType.USER_DEFINED)
        self.vocabulary[tokens_key] = self.vocabulary[tokens_key]._replace(value=tokens)
        if kinds:
            self.vocabulary[kinds_key] = self.vocabulary[kinds_key]._replace(value=kinds)

    def _replace_templates(self, tokenizer: Tokenizer) -> None:
        prefix, writer = f"{VOCABULARY}chat_template", GGUFWriter(None, self.donor.architecture)
        add_chat_templates(writer, tokenizer)
        self.vocabulary = {key: field for key, field in self.vocabulary.items() if not key.startswith(prefix)}
        for key, written in writer.kv_data[0].items():
            if key.startswith(prefix):
                self.vocabulary[key] = Field(int(written.type), written.value)

    def add_settings(self, writer: GGUFWriter) -> None:
        add_fields(writer, self._settings)

    def add_vocabulary(self, writer: GGUFWriter, tokenizer: Callable[[], Tokenizer]) -> None:
        if self.vocabulary:
            add_fields(writer, self.vocabulary)
        elif table := self.donor.tensors.get("token_embd.weight"):  # which may lack the source's padding rows
            with suppress(BitwrightError):  # neither has a vocabulary, and `check` has said so
                add_vocabulary(writer, tokenizer(), table.shape[0])


def tracer_of(target: Format, weights: Weights | None = None) -> Tracer:
    side_files = weights.source.checkpoint if weights and isinstance(weights.source, Artifact) else None
    return Tracer(target.inventory, find_checkout(target.options.llama_cpp), weights, side_files)


def add_fields(writer: GGUFWriter, fields: Mapping[str, Field]) -> None:
    for key, (kind, value, item) in fields.items():
        if value != []:
            writer.add_key_value(key, value, GGUFValueType(kind), None if item is None else GGUFValueType(item))
