"""Where a GGUF's layout and metadata come from: Bitwright itself, llama.cpp's converter, or a float GGUF."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gguf import GGUFValueType, GGUFWriter

from bitwright.errors import BitwrightError
from bitwright.formats.artifact import Artifact
from bitwright.formats.format import Format
from bitwright.formats.gguf.checkout import find_checkout
from bitwright.formats.gguf.container import Field, GgufModel, GgufTensor, open_either
from bitwright.formats.gguf.converter import ConverterError, Request
from bitwright.formats.gguf.differences import copied_differences, differences
from bitwright.formats.gguf.expressions import Constant
from bitwright.formats.gguf.layout import Layout, Stored
from bitwright.formats.gguf.metadata import add_settings, check_describable, rope_divisors
from bitwright.formats.gguf.names import ARCHITECTURES, named_layout
from bitwright.formats.gguf.reading import GgufTensors, layout_in, on_disk
from bitwright.formats.gguf.releases import crashes_on, for_released
from bitwright.formats.gguf.tracing import Trace, Tracer
from bitwright.formats.gguf.vocabulary import VOCABULARY, add_vocabulary, completed
from bitwright.model.roles import Role
from bitwright.model.tokenizer import Tokenizer
from bitwright.model.weights import Weights

_SAME = 0.01  # a float copy differs from its source by no more than a cast
_OWN_KEYS = ("general.architecture", "general.file_type", "general.quantization_version", "general.alignment")
_OWN_KEYS += ("split.", "bitwright.")  # type: ignore[assignment]
_INSTEAD = "Name a newer llama.cpp with --llama-cpp or a float GGUF with --metadata-from, or use another format"


class Description(ABC):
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


def description_of(target: Format) -> Description:
    if target.options.metadata_from is not None:
        return Donated(target, target.options.metadata_from)
    return Own(target) if target.graph.model_type in ARCHITECTURES else Converted(target)


class Own(Description):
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
                fields = tracer_of(self.target, weights).trace(Request(vocabulary=True)).fields
            return self._adopt_vocabulary(fields, loaded)

    def add_settings(self, writer: GGUFWriter) -> None:
        add_settings(writer, self.target)


class Converted(Description):
    def __init__(self, target: Format) -> None:
        super().__init__(target)
        self._trace = self._first_trace()
        self.layout, self.read = self._trace.layout, self._trace.read
        if reason := crashes_on(self.layout.architecture, self._trace.fields):
            raise target.refuse(reason, "Use --to mlx")
        used = {name for name, w in self.inventory.weights.items() if target.graph.used.intersection(w.fills)}
        if lost := sorted(name for name in used - self.read if not self.layout.holds(name)):
            target.notices.append(f"llama.cpp's converter leaves out {len(lost)} of the tensors, such as {lost[0]}.")

    def _first_trace(self) -> Trace:
        tracer = tracer_of(self.target)
        if predicting := [name for name, weight in self.inventory.weights.items() if weight.role is Role.MTP]:
            with suppress(ConverterError):  # the model runs without them
                if any(map((trace := tracer.trace(Request(mtp=True))).layout.holds, predicting)):
                    return trace
        try:
            return tracer.trace(Request())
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


class Donated(Description):
    """A float GGUF gives the metadata, and every tensor that is not whole rows of the source's matrices."""

    def __init__(self, target: Format, location: str) -> None:
        super().__init__(target)
        if not isinstance(donor := open_either(location), GgufModel):
            raise BitwrightError(f"{location} is not a GGUF file. Make one in float with llama.cpp's converter.")
        self.donor, self._location = on_disk(donor), location
        self._found = layout_in(self.donor, self.inventory, target.options.llama_cpp)
        self.layout = Layout(donor.architecture, {name: own for name, own in self._found.tensors.items() if own.parts})
        self.copied = {name: tensor for name, tensor in donor.tensors.items() if name not in self.layout.tensors}

    def check(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> list[str]:
        stored = GgufTensors(self.donor, self.inventory, self._found, weights)
        for name in self.layout.places:
            if stored.distance(self.inventory.weights[name]) > _SAME:
                raise BitwrightError(f"{self._location} has other values for {name}. Convert it from this model.")
        try:
            loaded = tokenizer()
        except BitwrightError:
            return ["The vocabulary is that of the GGUF that gives the metadata. The source has none to check it by."]
        return list(copied_differences(self.donor.fields, loaded, "The GGUF that gives the metadata"))

    def add_settings(self, writer: GGUFWriter) -> None:
        add_fields(writer, {key: own for key, own in self.donor.fields.items() if not key.startswith(_OWN_KEYS)})

    def add_vocabulary(self, writer: GGUFWriter, tokenizer: Callable[[], Tokenizer]) -> None:
        """It came with the settings."""


def tracer_of(target: Format, weights: Weights | None = None) -> Tracer:
    side_files = weights.source.checkpoint if weights and isinstance(weights.source, Artifact) else None
    return Tracer(target.inventory, find_checkout(target.options.llama_cpp), weights, side_files)


def add_fields(writer: GGUFWriter, fields: Mapping[str, Field]) -> None:
    for key, (kind, value, item) in fields.items():
        if value != []:
            writer.add_key_value(key, value, GGUFValueType(kind), None if item is None else GGUFValueType(item))
