"""One GGUF file, with a type chosen for each tensor."""

from collections.abc import Callable
from pathlib import Path

import torch
from gguf import GGUFValueType, GGUFWriter
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.ggml import fits, ggml_codec, type_bytes
from bitwright.codecs.scheme import CODEBOOKS, FLOAT, GGUF_TYPES, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.format import Contents, Format, Writer
from bitwright.formats.gguf.container import GgufModel, open_either
from bitwright.formats.gguf.differences import differences, donor_differences
from bitwright.formats.gguf.metadata import add_settings, check_describable, rope_divisors
from bitwright.formats.gguf.names import ARCHITECTURES, gguf_name, row_order
from bitwright.formats.gguf.reading import GgufTensors, on_disk, read_rows
from bitwright.formats.gguf.runtime import add_letters, installed
from bitwright.formats.gguf.vocabulary import add_vocabulary
from bitwright.formats.gguf.writing import FILE, SPOOL, Listed, Spool, write_language_model
from bitwright.formats.options import Options
from bitwright.formats.runtime import Runtime
from bitwright.model.inventory import Inventory
from bitwright.model.roles import TOWERS, Role
from bitwright.model.tokenizer import Tokenizer
from bitwright.model.weight import Weight
from bitwright.model.weights import Weights
from bitwright.solver.basis import Basis

#: What a budget chooses among. Where 256 divides the width, most older types are neither better nor faster.
_WIDE = (*CODEBOOKS, "Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_NARROW = ("IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
_SAME = 0.01  # a float copy differs from its source by no more than a cast
_OWN_KEYS = ("general.architecture", "general.file_type", "general.quantization_version", "general.alignment", "split.")


class Gguf(Format):
    """With `metadata_from`, that file gives the metadata and every tensor that is not one of the source's matrices."""

    name = "gguf"
    bit_widths = (1, 2, 3, 4, 5, 6, 8)
    group_sizes = (16, 32)
    default_group = 32
    no_mtp = "multi-token-prediction block: llama.cpp does not run it"

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        self.scale_dtype, self._donor = torch.float16, _open_donor(options.metadata_from)
        if not self._donor and self.graph.model_type not in ARCHITECTURES:
            raise self.refuse("Bitwright does not write its metadata", "Name a float GGUF of it with --metadata-from")
        if not self._donor:
            check_describable(self)
        self._architecture = self._donor.architecture if self._donor else ARCHITECTURES[self.graph.model_type]
        named = {name: gguf_name(inventory, self._architecture, w) for name, w in inventory.weights.items()}
        self._names = {name: stored for name, stored in named.items() if stored and self._writes(name, stored)}
        #: Tensors that stand for no one weight. They go, and count, with the final norm.
        self._carrier = [w.name for w in inventory.weights.values() if w.role is Role.NORM][-1]
        self._extras = self._list_extras()
        if inventory.has_towers:
            self.notices.append("llama.cpp takes the vision tower from a file of its own, which is not written here.")

    def _writes(self, name: str, stored: str) -> bool:
        weight = self.inventory.weights[name]
        theirs = self._donor.tensors.get(stored) if self._donor else None
        return not self._donor or (weight.quantizable and theirs is not None and theirs.shape == weight.shape)

    def _list_extras(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        if self._donor:
            taken = set(self._names.values())
            return {name: (t.kind, t.shape) for name, t in self._donor.tensors.items() if name not in taken}
        if unnamed := self.inventory.weights.keys() - self._names.keys():
            raise self.refuse(f"llama.cpp has no place for {min(unnamed)}", "Use --to mlx")
        return {name: ("F32", tuple(divisors.shape)) for name, divisors in rope_divisors(self).items()}

    def check_source(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> None:
        if not self._donor:
            self.notices += differences(tokenizer())
            return
        self.notices += donor_differences(self._donor, tokenizer)
        stored = GgufTensors(self._donor, weights)
        for name in self._names:
            if stored.distance(self.inventory.weights[name]) > _SAME:
                raise BitwrightError(
                    f"{self.options.metadata_from} has other values for {name}. Convert it from this model."
                )

    def runtimes(self) -> list[Runtime]:
        return [] if self._donor else installed(GgufTwin, FILE)

    def obstacle(self, weight: Weight) -> str | None:
        if weight.role in TOWERS:
            return "llama.cpp takes towers from a file of their own"
        if weight.roundable and (not weight.quantizable or weight.name not in self._names):
            return "GGUF holds it in float"
        if weight.roundable and weight.shape[-1] % 32:
            return f"32 does not divide its width of {weight.shape[-1]}"
        return super().obstacle(weight)

    def schemes(self, weight: Weight) -> list[Scheme]:
        return [] if self.obstacle(weight) else [scheme for scheme in GGUF_TYPES if fits(scheme.name, weight.shape)]

    def candidates(self, weight: Weight) -> list[Scheme]:
        offered = _WIDE if fits("Q4_K", weight.shape) else _NARROW
        return [scheme for scheme in self.schemes(weight) if scheme.name in offered]

    def float_dtype(self, weight: Weight) -> str:
        return weight.dtype if weight.quantizable and weight.dtype in ("BF16", "F16") else "F32"

    def why_changed(self, weight: Weight) -> str | None:
        if weight.role in TOWERS:
            return "not in this file: llama.cpp takes towers from a file of their own"
        return None if weight.name in self._names else "taken from the float GGUF, and counted with the final norm"

    def nbytes(self, weight: Weight, scheme: Scheme) -> int:
        extras = self._extras.values() if weight.name == self._carrier else ()
        own = super().nbytes(weight, scheme) if weight.name in self._names else 0
        return own + sum(type_bytes(kind, torch.Size(shape).numel()) for kind, shape in extras)

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        return ggml_codec(scheme.name)

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        return self._stored(weight, parts["blocks"])

    def keep(self, weight: Weight, values: Tensor, expert: int | None) -> Tensors:
        own = {}
        if weight.name in self._names:
            own = self._stored(weight, super().keep(weight, values, expert)[weight.name])
        return own | {name: self._extra(name) for name in (self._extras if weight.name == self._carrier else ())}

    def _extra(self, name: str) -> Tensor:
        return read_rows(self._donor, self._donor.tensors[name]) if self._donor else rope_divisors(self)[name]

    def _stored(self, weight: Weight, rows: Tensor) -> Tensors:
        order = row_order(self.inventory, self._architecture, weight)
        return {self._names[weight.name]: rows if order is None else rows[order]}

    def writer(self, folder: Path) -> Writer:
        return Spool(folder / SPOOL)

    def describe(self, contents: Contents) -> None:
        tensors = []
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            own = self.float_dtype(weight) if scheme == FLOAT else scheme.name.upper()
            for stored in contents.outcomes[name][0].stored_as:
                tensors.append(Listed(stored, *self._extras.get(stored, (own, weight.shape))))
        write_language_model(
            contents, self.inventory, self._architecture, lambda writer: self._add_metadata(writer, contents), tensors
        )

    def _add_metadata(self, writer: GGUFWriter, contents: Contents) -> None:
        if self._donor:
            for key, (kind, value, item) in self._donor.fields.items():
                if not key.startswith(_OWN_KEYS) and value != []:
                    writer.add_key_value(key, value, GGUFValueType(kind), None if item is None else GGUFValueType(item))
            return
        writer.add_name(contents.source)
        add_settings(writer, self)
        add_vocabulary(writer, contents.tokenizer(), self.inventory.vocabulary)


class GgufTwin(Gguf):
    """A twin has too few embeddings for the model's own tokenizer."""

    def _add_metadata(self, writer: GGUFWriter, contents: Contents) -> None:
        add_settings(writer, self)
        add_letters(writer, self.inventory.vocabulary)


def _open_donor(location: str | None) -> GgufModel | None:
    donor = None if location is None else open_either(location)
    if donor is not None and not isinstance(donor, GgufModel):
        raise BitwrightError(f"{location} is not a GGUF file. Make one in float with llama.cpp's converter.")
    return donor and on_disk(donor)
