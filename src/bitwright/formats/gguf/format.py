"""One GGUF model, with a type chosen for each tensor, and a file of its towers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from gguf import GGUFValue, GGUFValueType, GGUFWriter
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.ggml import fits, ggml_codec, type_bytes
from bitwright.codecs.scheme import CODEBOOKS, FLOAT, GGUF_TYPES, Q2_0, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Contents, Description, Format, Notice, Runtime, Writer
from bitwright.formats.gguf import hadamard, hadamard_keys
from bitwright.formats.gguf.checkout import NoConverterError
from bitwright.formats.gguf.config import CONFIG_KEY, kept_config
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.convert.builtin import ARCHITECTURES
from bitwright.formats.gguf.convert.layout import Layout, Stored, alike
from bitwright.formats.gguf.convert.lazy import Call, evaluate, nodes_of, weights_of
from bitwright.formats.gguf.convert.run import ConverterError
from bitwright.formats.gguf.convert.template import FromFloatGguf, FromSource, template_of, tracer_of
from bitwright.formats.gguf.convert.trace import ConverterTrace
from bitwright.formats.gguf.drafter import APART, DRAFTER_PREFIX, drafting_tensors, without_drafter
from bitwright.formats.gguf.ollama import releases as ollama
from bitwright.formats.gguf.ollama.modelfile import MODELFILE, WITH_TOWERS, Loading
from bitwright.formats.gguf.origin import Origin
from bitwright.formats.gguf.positions import LONG_FACTORS, limiting_keys, settings_for
from bitwright.formats.gguf.read import read_rows, require_whole
from bitwright.formats.gguf.readout import TYPES_NOTICE, TypesByPosition, add_readout_keys, why_not_in_llama_cpp
from bitwright.formats.gguf.releases import (
    BUILD,
    HADAMARD,
    LATE_TYPE,
    knows_projectors,
    later_build_sentence,
    slow_types_notice,
    why_later_build,
)
from bitwright.formats.gguf.runtime import add_letters, installed
from bitwright.formats.gguf.towers import TOWERS_FILE, copy_towers, projectors_of, trace_towers, write_towers
from bitwright.formats.gguf.write import (
    SPOOL,
    Arrivals,
    DraftingSpools,
    Joining,
    Listed,
    Spool,
    write_language_model,
    write_modelfile,
)
from bitwright.formats.memory import (
    WINDOWED,
    CachePrecision,
    RuntimeMemory,
    can_quantize_cache,
    model_family,
    runtime_layers,
)
from bitwright.formats.options import Options
from bitwright.formats.read.model import Artifact
from bitwright.formats.rope import global_rope, truncation_notice, unscaled_notice
from bitwright.formats.targets import LLAMA_CPP, LM_STUDIO, OLLAMA
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.privacy import without_locations
from bitwright.store.readout import Task, with_readout
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.text.examples import has_token_types
from bitwright.text.tokenizer import Tokenizer

#: What a budget chooses among. Where 256 divides the width, an older type gains only by its finer inputs on a CPU.
_WIDE = (*CODEBOOKS, "Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_K", "Q5_K", "Q5_0", "Q5_1", "Q6_K", "Q8_0")
_NARROW = ("IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
_IN_EVERY_RUNTIME = (Task.GENERATION, Task.EMBEDDING)
_HALVES = ("BF16", "F16")


class Gguf(Format):
    """A GGUF file. The rows of matrices are packed, and moved to where llama.cpp's layout has them.

    Any other tensor of the file is computed in float, and one weight carries it: the tensor is written with that
    weight, and counts toward its size.
    """

    name = "gguf"
    bit_widths = (1, 2, 3, 4, 5, 6, 8)
    group_sizes = (16, 32)
    default_group = 32
    takes_readouts = True

    def __init__(self, inventory: Inventory, options: Options, origin: Origin | None = None) -> None:
        super().__init__(inventory, options)
        self.scale_dtype = torch.float16
        self._origin = origin
        if inventory.readout and (reason := why_not_in_llama_cpp(inventory)):
            raise self.refuse(reason, "Use --to compressed-tensors")
        #: Whether the model reads pairs with token types, which llama.cpp lacks.
        self._has_token_types = False
        self.description = template_of(self, origin)
        #: llama.cpp's names for the kinds of the towers, or None if the output has no file of towers.
        self._projectors: list[str] | None = None
        self._weights: Weights | None = None
        self._towers: ConverterTrace | None = None
        #: For each weight, the tensors that are not packed rows and are written, and counted, with it.
        self._carried = self._assign_carriers()
        architecture = self.layout.architecture
        names = {*self.layout.tensors, *self.description.copied}
        #: The settings of the model's own file.
        self._metadata = self.description.metadata()
        #: The tensors that go to the drafter's file.
        self._drafting: set[str] = set()
        if architecture in APART and self._metadata.get(f"{architecture}.nextn_predict_layers"):
            self._drafting = drafting_tensors(names, inventory.layers)
            self._metadata = without_drafter(architecture, self._metadata)
        self.run_settings = settings_for(
            architecture, self._metadata, self.architecture, has_long_factors=LONG_FACTORS in names
        )
        self._check_positions(self._metadata)
        #: What in the model's file needs a later llama.cpp than the oldest that is tested.
        self._late_feature = why_later_build(architecture, self._metadata)
        #: The weights that are stored in the Hadamard basis if they are quantized.
        self._rotated: frozenset[str] = frozenset()
        if options.hadamard is not None:
            self._rotated = self._choose_rotated(options.hadamard)
            self._late_feature = HADAMARD
        if self._late_feature:
            self._record_notices([Notice(later_build_sentence(self._late_feature))])

    @classmethod
    def for_source(cls, source: Artifact, inventory: Inventory, options: Options) -> Self:
        return cls(inventory, options, source.origin)

    def with_options(self, options: Options) -> Self:
        return type(self)(self.inventory, options, self._origin)

    def _assign_carriers(self) -> dict[str, list[Listed]]:
        """Give each tensor that is not made of packed rows to a weight, and return those of each weight.

        A tensor goes with the first weight that it is computed from and that has no rows in the file, or else with a
        norm of the same layer. The final norm carries what is left.
        """
        weights = self.inventory.weights
        norm_of_layer = {weight.layer: weight.name for weight in weights.values() if weight.role is Role.NORM}
        last_resort = norm_of_layer.get(None) or [name for name, weight in weights.items() if not weight.stacked][-1]
        carried: dict[str, list[Listed]] = defaultdict(list)
        for stored in self.layout.tensors.values():
            if stored.parts:
                continue
            inputs = [weights[name] for name in weights_of(stored.node)]
            unplaced = [weight.name for weight in inputs if weight.name not in self.layout.places]
            if unplaced:
                carrier = unplaced[0]
            elif inputs:
                carrier = norm_of_layer.get(inputs[0].layer, last_resort)
            else:
                carrier = last_resort
            carried[carrier].append(Listed(stored.name, _float_kind(stored, inputs), stored.shape or (1,)))
        for name, tensor in self.description.copied.items():
            carried[last_resort].append(Listed(name, tensor.kind, tensor.shape))
        if self.options.hadamard and self.layout.architecture in hadamard_keys.ARCHITECTURES:
            carried[last_resort].append(
                Listed(hadamard.guard_name(self.layout.tensors), hadamard_keys.GUARD_TYPE, (1,))
            )
        return carried

    @property
    def can_take_hadamard(self) -> bool:
        """Whether the runtime that this file is for would apply `--hadamard` to this model."""
        return self.layout.architecture in hadamard_keys.ARCHITECTURES and self.options.runtime in (None, LLAMA_CPP)

    def _choose_rotated(self, block: int) -> frozenset[str]:
        """Return the weights that `--hadamard` applies to, or refuse it. A notice says if its block leaves some out."""
        if block not in hadamard.BLOCKS:
            raise BitwrightError(f"--hadamard takes a block size: one of {', '.join(map(str, hadamard.BLOCKS))}.")
        if self.layout.architecture not in hadamard_keys.ARCHITECTURES:
            raise self.refuse(
                f"llama.cpp applies a Hadamard transform only to {', '.join(hadamard_keys.ARCHITECTURES)}",
                "Drop --hadamard",
            )
        weights = self.inventory.weights.values()
        # llama.cpp may skip a drafting block, and the block's graph may not undo the rotation of the tables.
        drafts = any(weight.role is Role.MTP and self.layout.holds(weight.name) for weight in weights)
        tables = (Role.EMBEDDING, Role.HEAD) if drafts else ()
        unsuited = [w.name for w in weights if not w.quantizable or w.role in tables or self.why_not_quantizable(w)]
        by_block = {size: hadamard.rotatable_weights(self.layout, size, unsuited) for size in hadamard.BLOCKS}
        most = by_block[hadamard.BLOCKS[0]]
        widest = max(size for size, names in by_block.items() if names == most)
        if not by_block[block]:
            remedy = f"Use --hadamard {widest}" if most else "Drop --hadamard"
            raise self.refuse(f"{block} divides the width of none of its matrices", remedy)
        if by_block[block] != most:
            text = (
                f"{len(most - by_block[block])} matrices are not rotated, since {block} does not divide their width. "
                f"--hadamard {widest} would rotate them too."
            )
            self._record_notices([Notice(text)])
        return by_block[block]

    def _check_positions(self, metadata: Mapping[str, Any]) -> None:
        """Refuse a rotary embedding that no flag makes llama.cpp follow, and note what limits the context."""
        rope = global_rope(self.architecture)
        scaling = metadata.get(f"{self.layout.architecture}.rope.scaling.type")
        notices = []
        if scaling == "yarn" and not rope.get("truncate", True):
            notices.append(truncation_notice(self, LLAMA_CPP))
        if rope.get("rope_type") == "dynamic" and "alpha" not in rope:
            notices.append(unscaled_notice(self, LLAMA_CPP))
        if window := self.run_settings.window:
            text = (
                f"llama.cpp ignores this model's sliding window and would differ beyond {window} tokens, so the "
                "file's context ends there."
            )
            notices.append(Notice(text))
        if length := self.run_settings.short_context:
            text = (
                "llama.cpp chooses LongRoPE's factors by the size of its context, not by the length of the text. "
                f"Texts of up to {length} tokens need -c {length}, and longer ones a larger context."
            )
            notices.append(Notice(text))
        self._record_notices(notices)

    def runtime_memory(self) -> RuntimeMemory:
        """Describe llama.cpp's cache. Quantized values need flash attention, so the command turns that on."""
        # Only metadata from llama.cpp's own converter names a window.
        is_built_in = model_family(self.inventory) in ARCHITECTURES
        layers = runtime_layers(self.inventory, () if is_built_in else (*WINDOWED, "gemma2"))
        precisions = [CachePrecision(16, 16)]
        if can_quantize_cache(layers, 32):
            precisions += [CachePrecision(bits, bits + 0.5, 32, f"-ctk q{bits}_0 -ctv q{bits}_0") for bits in (8, 4)]
        # By default, llama.cpp saves gigabytes of earlier prompts, and up to 32 copies of what it cannot rewind.
        command = "llama-cli -m model.gguf -c {context} -ub {batch} -fa on --cache-ram 0"
        if any(layer.window or layer.state_bytes for layer in layers):
            command += " --ctx-checkpoints 0"
        return RuntimeMemory(LLAMA_CPP, command, layers, tuple(precisions))

    def check_context(self, tokens: int) -> None:
        window = self.run_settings.window
        if window and tokens > window:
            raise self.refuse(
                f"llama.cpp ignores its sliding window, and would be wrong beyond {window} tokens",
                f"Use --context {window}, or --to autoround",
            )

    def default_context(self, tokens: int) -> int:
        """Stay within a window that llama.cpp ignores, and within the range of LongRoPE's short factors."""
        return min(tokens, self.run_settings.window or tokens, self.run_settings.short_context or tokens)

    def run_flags(self, *, has_fitted_context: bool = False) -> tuple[str, ...]:
        """Return the flags for YaRN, and those for the context unless `--fit` has chosen one."""
        context = () if has_fitted_context else self.run_settings.context_flags
        return *self.run_settings.yarn_flags, *context

    def _why_later_build(self, schemes: Mapping[Weight, Scheme]) -> str | None:
        """Name what needs a later llama.cpp than the oldest that is tested, in a file with these schemes."""
        return self._late_feature or (LATE_TYPE if Q2_0 in schemes.values() else None)

    def why_not_in(self, runtime: str, schemes: Mapping[Weight, Scheme]) -> str | None:
        feature = self._why_later_build(schemes)
        if runtime == LM_STUDIO and self.inventory.task not in _IN_EVERY_RUNTIME:
            return "LM Studio gives no scores of a reranker or a classifier."
        if runtime == LM_STUDIO and feature:
            return f"No release of LM Studio is known to load it. {later_build_sentence(feature)}"
        if runtime == LM_STUDIO and self.run_settings.yarn_betas:
            return "LM Studio cannot be given this model's betas for YaRN."
        return super().why_not_in(runtime, schemes)

    def cautions(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        if self.inventory.task not in _IN_EVERY_RUNTIME:
            return {OLLAMA: "Ollama gives no scores of a reranker or a classifier."}
        if feature := self._why_later_build(schemes):
            return {OLLAMA: ollama.unknown_support(feature)}
        if self.run_settings.yarn_betas:
            return {OLLAMA: "Do not run it in Ollama, which cannot be given this model's betas for YaRN."}
        return {}

    def requirements(self, schemes: Mapping[Weight, Scheme], *, is_split: bool = False) -> dict[str, str]:
        sentence = f"llama.cpp b{BUILD} is the oldest build known to load it."
        if feature := self._why_later_build(schemes):
            sentence = later_build_sentence(feature)
        elif self._projectors and not knows_projectors(self._projectors):
            sentence = later_build_sentence("its towers")
        sentences = {LLAMA_CPP: sentence}
        if OLLAMA not in self.cautions(schemes):
            kinds = {self.ggml_type(weight, scheme) for weight, scheme in schemes.items() if scheme != FLOAT}
            sentences[OLLAMA] = ollama.requirement(self._why_later_ollama(kinds, is_split=is_split))
        return sentences

    def _why_later_ollama(self, kinds: Collection[str], *, is_split: bool) -> str | None:
        """Name what rules out the tested release of Ollama, in an output whose tensors have these ggml types."""
        architecture = self.layout.architecture
        names = {*self.layout.tensors, *self.description.copied}
        if is_split:
            return "a model in several files"
        if ollama.has_other_yarn(architecture, self._metadata):
            return "its rotary scaling, which earlier releases compute otherwise"
        return ollama.why_server_release(architecture, self._metadata, names, kinds)

    @property
    def layout(self) -> Layout:
        """The file's tensors, and where each weight's rows go in them."""
        return self.description.layout

    @cached_property
    def parameters(self) -> int:
        """The number of parameters in the model's own file, which has no towers and may lack a drafting block."""
        total = self.inventory.parameters
        for weight in self.inventory.weights.values():
            if weight.role in TOWERS or (weight.role is Role.MTP and not self.layout.holds(weight.name)):
                total -= weight.parameters
        return total

    @classmethod
    def why_no_mtp(cls, options: Options) -> str | None:
        reason = super().why_no_mtp(options)
        if not reason and options.metadata_from is not None:
            return "multi-token-prediction block: taken from the float GGUF, if that has it"
        return reason

    def with_weights(self, weights: Weights) -> Self:
        return self._replace(_weights=weights, description=self.description.with_weights(weights))

    def check_source(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> tuple[Self, list[str]]:
        """Check the source against its description, and trace the towers. Without them, the output takes only text."""
        attached = self.with_weights(weights)
        description, notices = attached.description.checked(weights, tokenizer)
        try:
            towers = trace_towers(tracer_of(self, weights)) if self.inventory.has_towers else None
        except NoConverterError as error:
            raise self.refuse(
                "its towers need llama.cpp's converter, which cannot be fetched",
                "Run the command once with a network, or name a checkout of llama.cpp with --llama-cpp",
            ) from error
        except ConverterError as error:
            towers = None
            reason = f"fails on the towers ({without_locations(str(error))})"
            remedy = " Put the model's preprocessor_config.json beside it." if "'image_mean'" in reason else ""
            notices.append(
                f"The output takes only text, without an mmproj file: llama.cpp's converter {reason}.{remedy}"
            )
        given = weights.source.projector if isinstance(weights.source, Artifact) else None
        described = towers or (given and require_whole(given))
        projectors = projectors_of(described.fields) if described else None
        if self.inventory.readout and has_token_types(tokenizer(), self.inventory):
            attached = attached._replace(_has_token_types=True)
            notices.append(TYPES_NOTICE)
        return attached._replace(description=description, _towers=towers, _projectors=projectors), notices

    def as_served(self, weights: Weights) -> Weights:
        return weights.then(TypesByPosition()) if self._has_token_types else weights

    def runtimes(self) -> list[Runtime]:
        if isinstance(self.description, FromFloatGguf | FromSource) or self.inventory.readout:
            return []
        return installed(
            lambda inventory, _: GgufTwin(inventory, self.options),
            self.options.llama_cpp,
            needs_later_build=bool(self._late_feature),
        )

    def rounds(self, weight: Weight) -> bool:
        return weight.roundable or (weight.drafts and weight.name in self.layout.places)

    def unit(self, weight: Weight) -> str:
        """Name the first weight of the tensor that this one is merged into, since a tensor has one type."""
        for place in self.layout.places.get(weight.name, ()):
            if len(place.stored.parts) > 1:
                return place.stored.parts[0].weight
        return weight.name

    def why_not_quantizable(self, weight: Weight) -> str | None:
        if weight.role in TOWERS:
            return "llama.cpp takes towers from a file of their own"
        places = self.layout.places.get(weight.name, [])
        movable = places and all(not place.stored.kind and alike(place.part, places[0].part) for place in places)
        if self.rounds(weight) and not movable:
            return "GGUF holds it in float"
        if self.rounds(weight) and weight.shape[-1] % 32:
            return f"32 does not divide its width of {weight.shape[-1]}"
        return super().why_not_quantizable(weight)

    def schemes(self, weight: Weight) -> list[Scheme]:
        if self.why_not_quantizable(weight):
            return []
        return [scheme for scheme in GGUF_TYPES if fits(scheme.name, weight.shape)]

    def candidates(self, weight: Weight) -> list[Scheme]:
        offered: tuple[str, ...] = _WIDE if fits("Q4_K", weight.shape) else _NARROW
        if offered is _NARROW and self.options.low_bits:  # Nothing else goes below 4.5 bits at such a width.
            offered = (*offered, Q2_0.name)
        return [scheme for scheme in self.schemes(weight) if scheme.name in offered]

    def substitutes(self, legal: list[Scheme], asked: Scheme | None) -> list[Scheme]:
        """Q2_0 would shut out older runtimes, so a tensor gets it only by name or under `--low-bits`."""
        return legal if asked == Q2_0 or self.options.low_bits else [scheme for scheme in legal if scheme != Q2_0]

    def float_dtype(self, weight: Weight) -> str:
        if places := self.layout.places.get(weight.name):
            stored = places[0].stored
            return _float_kind(stored, [self.inventory.weights[part.weight] for part in stored.parts])
        return "F32" if TORCH_DTYPES[weight.dtype].is_floating_point else weight.dtype

    def why_changed(self, weight: Weight) -> str | None:
        if weight.role in TOWERS:
            return f"not in the model's file or its size, but in {TOWERS_FILE} if there is one"
        if isinstance(self.description, FromFloatGguf) and not self.layout.holds(weight.name):
            return "taken from the float GGUF, and counted with the final norm"
        if weight.role is Role.MTP and self._drafting and self.layout.holds(weight.name):
            return f"in the drafter's file, whose name starts with {DRAFTER_PREFIX}"
        if self.layout.holds(weight.name):
            return None
        if weight.name in self.description.read:
            return "in the metadata"
        return "not in the file: llama.cpp does not use it"

    def nbytes(self, weight: Weight, scheme: Scheme) -> int:
        rows = weight.matrices * sum(place.part.count for place in self.layout.places.get(weight.name, ()))
        row_bytes = type_bytes(self.ggml_type(weight, scheme), rows * weight.shape[-1]) if rows else 0
        return row_bytes + sum(tensor.nbytes for tensor in self._carried.get(weight.name, ()))

    def ggml_type(self, weight: Weight, scheme: Scheme) -> str:
        """Return the name of the ggml type in which a weight's rows are stored under a scheme."""
        return self.float_dtype(weight) if scheme == FLOAT else scheme.name.upper()

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        return ggml_codec(scheme.name)

    def input_block(self, weight: Weight, scheme: Scheme) -> int | None:
        """Return the block of llama.cpp on a CPU. CUDA's is 32 for every type, and Metal leaves the inputs in float."""
        if scheme == FLOAT:
            return None
        return 32 if fits(scheme.name, (128,)) else 256

    def rotates(self, weight: Weight) -> bool:
        return weight.name in self._rotated

    def basis(self, weight: Weight, scheme: Scheme, W: Tensor, H: Tensor | None) -> Basis | None:
        return self.column_basis(weight)

    def column_basis(self, weight: Weight) -> Basis | None:
        """Return the converter's reordering and scaling of the columns, followed by `--hadamard`, or None for neither.

        Groups of weights and blocks of inputs are formed in this basis.
        """
        part = self.layout.places[weight.name][0].part
        width = weight.shape[-1]
        block = self.options.hadamard
        rotation = hadamard.written_basis(width, block) if block and self.rotates(weight) else None
        if part.columns is None and part.factor == 1:
            return rotation
        R = torch.eye(1)
        if rotation or part.columns is not None:
            order = torch.eye(width)[:, slice(None) if part.columns is None else part.columns]
            R = rotation.forward(order) if rotation else order
        return Basis(torch.full((width,), part.factor), R)

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        return {place.key: place.part.take(parts["blocks"]) for place in self.layout.places[weight.name]}

    def keep(self, weight: Weight, values: Tensor, expert: int | None) -> Tensors:
        """Return a weight's rows as the converter arranges them, and the tensors that the weight carries."""

        def load(name: str) -> Tensor:
            if name == weight.name and not self._has_token_types:
                return values
            assert self._weights
            return self.as_served(self._weights).load(self.inventory.weights[name])

        tensors: Tensors = {}
        for place in self.layout.places.get(weight.name, ()):
            part = place.part
            rows = part.take(values)
            if part.columns is not None:
                rows = rows[..., part.columns]
            if part.factor != 1:
                rows = part.factor * rows.float()
            tensors[place.key] = rows.to(TORCH_DTYPES[self.float_dtype(weight)])
        for name, kind, _ in self._carried.get(weight.name, ()):
            if kind == hadamard_keys.GUARD_TYPE:
                tensors[name] = torch.tensor([hadamard.GUARD_BYTE], dtype=torch.uint8)
            elif name in self.description.copied:
                tensors[name] = read_rows(self._file_to_copy_from(), name)
            else:
                tensors[name] = evaluate(self.layout.tensors[name].node, load).to(TORCH_DTYPES[kind])
        return tensors

    def _file_to_copy_from(self) -> GgufModel:
        if isinstance(self.description, FromFloatGguf):
            return self.description.donor
        assert self._weights and isinstance(self._weights.source, Artifact) and self._weights.source.gguf
        return self._weights.source.gguf

    def writer(self, folder: Path) -> Writer:
        stacks = {name for name, weight in self.inventory.weights.items() if weight.stacked}
        spool = DraftingSpools(folder, self._drafting) if self._drafting else Spool(folder / SPOOL)
        return Joining(spool, self.layout, stacks, folder)

    def describe(self, contents: Contents) -> Description:
        """Assemble the model's files from the spooled tensors, and write the towers' file and Ollama's Modelfile."""
        tensors = self._tensor_list(contents)
        add_metadata = partial(self._add_metadata, contents=contents)
        architecture = self.layout.architecture
        kinds = {tensor.kind for tensor in tensors}
        files, notices = write_language_model(
            contents, self.inventory, architecture, add_metadata, tensors, self._drafting
        )
        if notice := slow_types_notice(kinds):
            notices.append(notice)
        if self._drafting:
            notices.append(
                f"The multi-token-prediction block has a file of its own, {DRAFTER_PREFIX}*.gguf, for llama.cpp to "
                "draft with. The model runs without it."
            )
        if self._towers and self._weights:
            write_towers(self._towers, self._weights, contents.folder / TOWERS_FILE)
        elif contents.original and contents.original.projector:
            copy_towers(contents.original.projector, contents.folder / TOWERS_FILE)
        # A trial's output has no name, and needs no Modelfile.
        if contents.labels.name and self.inventory.task in _IN_EVERY_RUNTIME:
            notices += self._write_modelfile(contents, files, kinds)
        return Description(notices, is_split=len(files) > 1)

    def _tensor_list(self, contents: Contents) -> list[Listed]:
        """List the file's tensors in the order in which they were written, which is when their last part arrived."""
        tensors = []
        arrivals = Arrivals(self.layout)
        for name, (scheme,) in contents.schemes.items():
            kind = self.ggml_type(self.inventory.weights[name], scheme)
            carried = {tensor.name: tensor for tensor in self._carried.get(name, ())}
            for key in contents.outcomes[name][0].stored_as:
                completed = arrivals.completes(key)
                if completed:
                    listed = carried.get(completed) or Listed(completed, kind, self.layout.tensors[completed].shape)
                    tensors.append(listed)
        return tensors

    def _write_modelfile(self, contents: Contents, files: Sequence[Path], kinds: Collection[str]) -> list[str]:
        """Write the Modelfile, and return notices. Towers that would stop the card's release get a second one."""
        projectors = self._projectors or []
        if self._late_feature:  # Any release that loads the model is later than those known.
            takes_projector = True
        elif self._why_later_ollama(kinds, is_split=len(files) > 1):
            takes_projector = knows_projectors(projectors)
        else:
            takes_projector = ollama.tested_release_takes(projectors)
        loading = Loading(
            architecture=self.layout.architecture,
            files=[file.name for file in files],
            projector=None if self._projectors is None else TOWERS_FILE,
            context=contents.context or self.run_settings.context,
            cache_bits=contents.cache_bits,
        )
        if readout := self.inventory.readout:  # Ollama cuts a text to its context, as the model's own library does.
            loading = loading._replace(context=readout.longest and self.inventory.longest(readout.longest), embeds=True)
        if takes_projector:
            return write_modelfile(contents, loading)
        write_modelfile(contents, loading, MODELFILE + WITH_TOWERS)
        release = f"{ollama.SERVER_RELEASE} or later" if knows_projectors(projectors) else "that knows these towers"
        notice = (
            f"For pictures or audio, use an Ollama {release}, and give it {MODELFILE}{WITH_TOWERS} in place of "
            f"{MODELFILE}. That one takes only text, since {TOWERS_FILE} stops the model in earlier releases."
        )
        return [notice, *write_modelfile(contents, loading._replace(projector=None))]

    def _add_metadata(self, writer: GGUFWriter, contents: Contents) -> None:
        writer.add_string(CONFIG_KEY, kept_config(with_readout(self.base_config(), self.inventory.readout)))
        self.description.add_settings(writer)
        if self.inventory.readout:
            add_readout_keys(writer, self.inventory)
        for key, tokens in limiting_keys(self.layout.architecture, self.run_settings).items():
            writer.kv_data[0][key] = GGUFValue(tokens, GGUFValueType.UINT32)
        if self.options.hadamard:
            rotated = [
                name for name, (scheme,) in contents.schemes.items() if scheme != FLOAT and name in self._rotated
            ]
            hadamard.add_keys(writer, self.layout, rotated, self.options.hadamard)
        self._add_vocabulary(writer, contents)

    def _add_vocabulary(self, writer: GGUFWriter, contents: Contents) -> None:
        self.description.add_vocabulary(writer, contents.tokenizer)


class GgufTwin(Gguf):
    """The GGUF of a tiny random model, which has too few embeddings for the real model's tokenizer."""

    def _add_vocabulary(self, writer: GGUFWriter, contents: Contents) -> None:
        add_letters(writer, self.inventory.vocabulary)


def _float_kind(stored: Stored, read: list[Weight]) -> str:
    """Return the ggml type of a float tensor that is made from these weights.

    It keeps 16 bits where that loses nothing. A router never does, since runtimes would narrow its inputs too.
    """
    if stored.kind:
        return stored.kind
    dtypes = {"F32" if weight.role is Role.ROUTER else weight.dtype for weight in read}
    is_one_half_type = len(dtypes) == 1 and dtypes <= set(_HALVES)
    if is_one_half_type and not any(isinstance(node, Call) for node in nodes_of(stored.node)):
        return dtypes.pop()
    return "F32"
