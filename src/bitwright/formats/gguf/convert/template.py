"""A template is everything in a GGUF but the values of its weights: the layout, the settings and the vocabulary.

    BuiltIn        takes them from Bitwright's own tables, for the families in `builtin.py`.
    FromConverter  traces llama.cpp's converter, for every other family.
    FromFloatGguf  takes them from the file that `--metadata-from` names.
    FromSource     keeps those of a source that is a GGUF.

A template is made from headers alone, so that a plan needs no weights. `with_weights` and `checked` then return
copies of it that know the values and the tokenizer.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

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
from bitwright.formats.gguf.convert.donor import (
    holds_values,
    lasting_settings,
    other_settings,
    public_settings_of,
    vocabulary_of,
)
from bitwright.formats.gguf.convert.layout import Layout, Stored
from bitwright.formats.gguf.convert.lazy import Constant, Leaf, weights_of
from bitwright.formats.gguf.convert.run import ConverterError, ConverterRequest
from bitwright.formats.gguf.convert.trace import ConverterTrace, Tracer
from bitwright.formats.gguf.drafter import drafting_tensors, without_drafter
from bitwright.formats.gguf.hadamard_keys import is_declared
from bitwright.formats.gguf.origin import Origin
from bitwright.formats.gguf.read import GgufTensors, layout_in, on_disk, scale_name_of
from bitwright.formats.gguf.releases import crashes_on, for_released
from bitwright.formats.gguf.tokenizer.check import copied_differences, differences
from bitwright.formats.gguf.tokenizer.encoders import add_example_keys, encoder_vocabulary
from bitwright.formats.gguf.tokenizer.special import STOP_KEYS, Vocabulary
from bitwright.formats.gguf.tokenizer.write import VOCABULARY, add_chat_templates, add_vocabulary, completed, stop_ids
from bitwright.formats.read.model import Artifact
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.text.tokenizer import Tokenizer

#: A float copy differs from its source only by a cast, whose relative error is below this.
_MAX_CAST_ERROR = 0.01
_INSTEAD = "Name a newer llama.cpp with --llama-cpp or a float GGUF with --metadata-from, or use another format"
_INSTEAD_WITH_READOUT = "Name a newer llama.cpp with --llama-cpp, or use --to compressed-tensors"


class Template(ABC):
    """A template gives a GGUF its layout, its settings and its vocabulary."""

    layout: Layout
    #: Weights whose values are in the metadata.
    read: frozenset[str] = frozenset()

    def __init__(self, target: Format) -> None:
        self.target = target
        self.inventory = target.inventory
        #: The tokenizer's metadata, unless Bitwright's own writer gives it.
        self.vocabulary: dict[str, Field] = {}
        #: Tensors that are taken from a float GGUF as they are.
        self.copied: dict[str, GgufTensor] = {}

    def with_weights(self, weights: Weights) -> Self:
        """Return a copy that has whatever needs the model's values and side files."""
        template = copy.copy(self)
        template._attach(weights)
        return template

    def checked(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> tuple[Self, list[str]]:
        """Return a copy whose vocabulary is settled, and the notices on that vocabulary, or refuse the model."""
        template = copy.copy(self)
        if self.inventory.readout:
            template.vocabulary, notices = encoder_vocabulary(tokenizer(), self.inventory)
            if template.vocabulary:
                return template, notices
        template.vocabulary = dict(self.vocabulary)
        return template, template._check(weights, tokenizer)

    def _attach(self, weights: Weights) -> None:  # noqa: B027
        """Take what needs the model's values and side files."""

    @abstractmethod
    def _check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        """Settle the vocabulary, and return notices on how it departs from the source's, or refuse the model."""

    @abstractmethod
    def add_settings(self, writer: GGUFWriter) -> None:
        """Write the architecture's settings as metadata."""

    def metadata(self) -> dict[str, Any]:
        """Return the values that `add_settings` writes, by key."""
        writer = GGUFWriter(None, self.layout.architecture)
        self.add_settings(writer)
        return {key: field.value for key, field in writer.kv_data[0].items()}

    def add_vocabulary(self, writer: GGUFWriter, tokenizer: Callable[[], Tokenizer]) -> None:
        """Write the vocabulary that `checked` adopted, or else the one that Bitwright makes from the tokenizer."""
        if self.vocabulary:
            add_fields(writer, self.vocabulary)
        else:
            add_vocabulary(writer, tokenizer(), self.inventory.vocabulary)
        if self.inventory.readout:
            add_example_keys(writer, tokenizer(), self.inventory)

    def _adopt_vocabulary(self, fields: Mapping[str, Field], tokenizer: Tokenizer) -> list[str]:
        """Take the converter's vocabulary if it is usable, and return notices on the one that will be written."""
        self.vocabulary = completed(fields, tokenizer, self.inventory.vocabulary)
        if self.vocabulary:
            return list(copied_differences(self.vocabulary, tokenizer, "llama.cpp's converter"))
        return differences(tokenizer)


def template_of(target: Format, origin: Origin | None = None) -> Template:
    """Return the first template that there is: a named float GGUF, the source's, a built-in one, or the converter's."""
    if target.options.metadata_from is not None:
        return FromFloatGguf(target, target.options.metadata_from)
    if origin:
        return FromSource(target, origin)
    return BuiltIn(target) if target.graph.model_type in ARCHITECTURES else FromConverter(target)


class BuiltIn(Template):
    """This template needs the converter only for a vocabulary that Bitwright cannot write."""

    def __init__(self, target: Format) -> None:
        super().__init__(target)
        check_describable(target)
        self.layout = named_layout(self.inventory, ARCHITECTURES[target.graph.model_type])
        for name, divisors in rope_divisors(target).items():
            self.layout.tensors[name] = Stored(name, (len(divisors),), Constant((len(divisors),), divisors), "F32")
        for name, weight in self.inventory.weights.items():
            if weight.role is not Role.MTP and not self.layout.holds(name):
                raise target.refuse(f"llama.cpp has no place for {name}", "Use --to mlx")

    def _check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        loaded = tokenizer()
        try:
            return differences(loaded)
        except BitwrightError:
            fields: dict[str, Field] = {}
            with suppress(BitwrightError, ConverterError):  # The first error is then raised again.
                fields = tracer_of(self.target, weights).trace(ConverterRequest(vocabulary=True)).fields
            return self._adopt_vocabulary(fields, loaded)

    def add_settings(self, writer: GGUFWriter) -> None:
        add_settings(writer, self.target)


class FromConverter(Template):
    """This template traces the converter twice: on headers for the plan, and then with values and side files."""

    def __init__(self, target: Format) -> None:
        super().__init__(target)
        self._trace = self._first_trace()
        self.layout = self._trace.layout
        self.read = self._trace.read
        if reason := crashes_on(self.layout.architecture, self._trace.fields):
            raise target.refuse(reason, "Use --to mlx")
        used = {name for name, weight in self.inventory.weights.items() if target.graph.used.intersection(weight.fills)}
        lost = sorted(name for name in used - self.read if not self.layout.holds(name))
        if lost:
            reason = f"llama.cpp's converter leaves out {len(lost)} of the tensors that it uses, such as {lost[0]}"
            raise target.refuse(reason, "Name a newer llama.cpp with --llama-cpp, or use --to autoround")

    def _first_trace(self) -> ConverterTrace:
        """Trace with the multi-token-prediction blocks if the converter keeps any, and otherwise without them."""
        tracer = tracer_of(self.target)
        mtp_weights = [name for name, weight in self.inventory.weights.items() if weight.role is Role.MTP]
        if mtp_weights:
            with suppress(ConverterError):  # The model runs without them.
                trace = tracer.trace(ConverterRequest(mtp=True))
                if any(trace.layout.holds(name) for name in mtp_weights):
                    return trace
        try:
            return tracer.trace(ConverterRequest())
        except ConverterError as error:
            instead = _INSTEAD_WITH_READOUT if self.inventory.readout else _INSTEAD
            raise self.target.refuse(f"llama.cpp's converter fails ({error})", instead) from error

    def _attach(self, weights: Weights) -> None:
        """Trace again, for the metadata and the computed tensors. Matrices keep the places that the plan counts on."""
        request = replace(self._trace.request, vocabulary=isinstance(weights.source, Artifact))
        try:
            self._trace = tracer_of(self.target, weights).trace(request, self._trace.spelling)
        except ConverterError as error:
            raise self.target.refuse(f"llama.cpp's converter fails ({error})", _INSTEAD) from error
        if _outline(self.layout) != _outline(self._trace.layout):
            raise self.target.refuse("its tensors in llama.cpp depend on more than config.json", _INSTEAD)
        computed = {name: stored for name, stored in self._trace.layout.tensors.items() if not stored.parts}
        self.layout = Layout(self.layout.architecture, self.layout.tensors | computed)

    def _check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        return self._adopt_vocabulary(self._trace.fields, tokenizer())

    def add_settings(self, writer: GGUFWriter) -> None:
        fields = for_released(self.layout.architecture, self._trace.fields)
        add_fields(writer, {key: field for key, field in fields.items() if _is_setting(key)})


def _outline(layout: Layout) -> dict[str, tuple[int, ...] | None]:
    """Return what two traces must agree in: the names of all tensors, and the shapes of the computed ones."""
    return {name: None if stored.parts else stored.shape for name, stored in layout.tensors.items()}


def _is_setting(key: str) -> bool:
    """Tell whether a key of the converter's is neither of the vocabulary nor a label, which Bitwright writes itself."""
    if key.startswith("general."):
        return key.startswith("general.sampling.")
    return not key.startswith(VOCABULARY)


class FromFloatGguf(Template):
    """A float GGUF gives the metadata and the layout. Tensors are copied from it only where the layout is unknown."""

    def __init__(self, target: Format, location: str) -> None:
        super().__init__(target)
        donor = open_either(location)
        if not isinstance(donor, GgufModel):
            raise BitwrightError(f"{location} is not a GGUF file. Make one in float with llama.cpp's converter.")
        if is_declared(donor.fields):
            raise BitwrightError(
                f"{location} has a Hadamard transform, which its metadata would claim for the output too. Give "
                "--metadata-from a file without one."
            )
        self.donor = on_disk(donor)
        self._location = location
        self._donor_layout = layout_in(self.donor, self.inventory, target.options.llama_cpp)
        known = {name: stored for name, stored in self._donor_layout.tensors.items() if weights_of(stored.node)}
        self.layout = Layout(donor.architecture, self._selection_biases() | known)
        self.copied = {name: tensor for name, tensor in donor.tensors.items() if name not in self.layout.tensors}
        self._settings = public_settings_of(self.donor)
        if target.options.drop_mtp and self.donor.get(".nextn_predict_layers"):
            self._settings = _drop_drafter(self, self._settings)
        self.vocabulary = vocabulary_of(self.donor)

        refitted = [weight for weight in self._unplaced() if weight.role in target.options.refit_roles]
        if refitted:
            raise BitwrightError(
                f"--refit changes {refitted[0].name}, which would be copied from {location} as it is there. Drop "
                "--refit, or name a llama.cpp that converts this model with --llama-cpp."
            )
        if setting := next(other_settings(self.donor, target.architecture), None):
            raise BitwrightError(f"{location} is of another model: {setting}. Convert it from this model.")

    def _selection_biases(self) -> dict[str, Stored]:
        """Return the routers' selection biases as tensors to take from the source, since the job may centre them.

        This is safe without a layout, since every converter writes them unchanged, under one name.
        """
        biases = {}
        for weight in self.inventory.weights.values():
            if weight.role is not Role.SELECTION_BIAS:
                continue
            name = gguf_name(self.inventory, self.donor.architecture, weight)
            if name and name in self.donor.tensors and self.donor.tensors[name].shape == weight.shape:
                biases[name] = Stored(name, weight.shape, Leaf(weight.shape, weight.name), "F32")
        return biases

    def _unplaced(self) -> list[Weight]:
        """Return the weights that the model uses and the output can have only as copies of the donor's tensors."""
        used = self.inventory.graph.used
        return [
            weight
            for weight in self.inventory.weights.values()
            if weight.role not in TOWERS and used.intersection(weight.fills) and not self.layout.holds(weight.name)
        ]

    def _check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        """Refuse a donor with other values than the source's, and then fit its vocabulary to the source's tokenizer."""
        stored = GgufTensors(self.donor, self.inventory, self._donor_layout, weights)
        for name in self.layout.places:
            if stored.distance(self.inventory.weights[name]) > _MAX_CAST_ERROR:
                raise BitwrightError(f"{self._location} has other values for {name}. Convert it from this model.")
        for weight in self._unplaced():
            self._check_copy(weight, weights)
        try:
            loaded = tokenizer()
        except BitwrightError:
            return ["The vocabulary is that of the GGUF that gives the metadata. The source has none to check it by."]
        return self._follow_tokenizer(loaded)

    def _check_copy(self, weight: Weight, weights: Weights) -> None:
        """Refuse a donor whose tensor for a weight is not the source's.

        The tensor's name is unknown, so any of the weight's size in the weight's block may be it.
        """
        block = None if weight.layer is None else str(weight.layer)
        names = [
            name
            for name, tensor in self.copied.items()
            if math.prod(tensor.shape) == weight.parameters and _block_of(name) == block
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
        """Give added tokens the source's names. A fine-tune may name a reserved token for its chat template."""
        tokens_key = f"{VOCABULARY}ggml.tokens"
        kinds_key = f"{VOCABULARY}ggml.token_type"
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
        prefix = f"{VOCABULARY}chat_template"
        writer = GGUFWriter(None, self.donor.architecture)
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
        elif embedding := self.donor.tensors.get("token_embd.weight"):
            # The donor's embedding gives the size, since it may lack the source's padding rows.
            with suppress(BitwrightError):  # Neither has a vocabulary, and `checked` has said so.
                add_vocabulary(writer, tokenizer(), embedding.shape[0])


class FromSource(Template):
    """A source that is a GGUF keeps its metadata and its vocabulary. Only what is no weight of the model is copied."""

    def __init__(self, target: Format, origin: Origin) -> None:
        super().__init__(target)
        known = {name: stored for name, stored in origin.layout.tensors.items() if weights_of(stored.node)}
        self.layout = Layout(origin.layout.architecture, known)
        # The reader has applied a matrix's separate scale.
        applied = set(map(scale_name_of, known))
        self.copied = {name: tensor for name, tensor in origin.tensors.items() if name not in {*known, *applied}}
        self.vocabulary = {key: field for key, field in origin.fields.items() if key.startswith(VOCABULARY)}
        self._settings = lasting_settings(origin.fields)
        if target.options.drop_mtp:
            self._settings = _drop_drafter(self, self._settings)
        if target.options.rotate and drafting_tensors(self.copied, self.inventory.layers):
            raise target.refuse("its drafting block is copied, and would not fit a rotated model", "Add --drop-mtp")

    def _check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        return []

    def add_settings(self, writer: GGUFWriter) -> None:
        add_fields(writer, self._settings)


def _drop_drafter(template: Template, settings: dict[str, Field]) -> dict[str, Field]:
    """Take any multi-token-prediction block out of a template's copied tensors, and return the settings without it."""
    for name in drafting_tensors(template.copied, template.inventory.layers):
        del template.copied[name]
    kept = without_drafter(template.layout.architecture, {key: field.value for key, field in settings.items()})
    return {key: settings[key]._replace(value=value) for key, value in kept.items()}


def _block_of(name: str) -> str | None:
    return name.split(".")[1] if name.startswith("blk.") else None


def tracer_of(target: Format, weights: Weights | None = None) -> Tracer:
    """Return a tracer for a format's model. With `weights`, the converter also sees the values and the side files."""
    side_files = weights.source.checkpoint if weights and isinstance(weights.source, Artifact) else None
    return Tracer(target.inventory, find_checkout(target.options.llama_cpp), weights, side_files)


def add_fields(writer: GGUFWriter, fields: Mapping[str, Field]) -> None:
    """Write fields as metadata, except for empty arrays, which the gguf package refuses."""
    for key, (kind, value, item) in fields.items():
        if value != []:
            writer.add_key_value(key, value, GGUFValueType(kind), None if item is None else GGUFValueType(item))
