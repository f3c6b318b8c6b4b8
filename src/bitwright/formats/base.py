"""What a format declares about itself."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from bitwright.codecs.activations import Activations
from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scheme import FLOAT, NATIVE, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.labels import Labels
from bitwright.formats.options import Options
from bitwright.formats.read.model import Artifact
from bitwright.formats.runtime import Runtime
from bitwright.model.graph.meta_model import resolve_config
from bitwright.model.graph.roles import Role
from bitwright.model.graph.settings import MTP_COUNT
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.header import DTYPE_BITS, FLOAT_DTYPES
from bitwright.store.privacy import public_settings
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.store.writer import ShardWriter
from bitwright.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Outcome:
    """What became of one matrix, or of a tensor that is none."""

    scheme: str
    stored_as: tuple[str, ...]
    nbytes: int
    #: None where no calibration was needed: the values were kept.
    tokens: int | None = None
    squared_error: float = 0.0
    squared_norm: float = 0.0
    loss: float | None = 0.0
    fallback: str | None = None
    #: Whether channel scales were folded into it.
    smoothed: bool = False
    #: Whether it is a float that distillation has changed.
    refitted: bool = False


@dataclass(frozen=True)
class Contents:
    """An output whose weights and side files have been written."""

    folder: Path
    source: str
    schemes: Mapping[str, Sequence[Scheme]]
    outcomes: Mapping[str, Sequence[Outcome]]
    tokenizer: Callable[[], Tokenizer]
    labels: Labels = field(default_factory=Labels)
    #: The source's tensors, with those that the inventory leaves out.
    original: Artifact | None = None
    #: The context that `--fit` made room for, in tokens, and the bits of each value in that cache.
    context: int | None = None
    cache_bits: int = 16
    #: `describe` adds what the user should know.
    notices: list[str] = field(default_factory=list)
    #: It also adds any left-out tensors that it puts in a file apart, each with the reason.
    set_aside: dict[str, str] = field(default_factory=dict)


class Writer(Protocol):
    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        """Write one weight's tensors, each given as pieces of its first axis."""

    def finish(self) -> None: ...


class Format(ABC):
    """A format, applied to one model. Construction refuses a model that its runtimes cannot load."""

    name: ClassVar[str]
    bit_widths: tuple[int, ...]
    group_sizes: tuple[int, ...] = (32, 64, 128)
    #: The group of `--bits` and `--set` when none is named.
    default_group: int
    #: The safetensors metadata that its loaders expect.
    metadata: ClassVar[dict[str, str]] = {"format": "pt"}
    #: Why multi-token-prediction blocks must be left out, where they must.
    no_mtp: ClassVar[str | None] = None
    #: Whether each expert has tensors of its own, and whether it may also have a scheme of its own.
    splits_experts: ClassVar[bool] = False
    mixes_experts: ClassVar[bool] = False
    #: Whether a source is searched for weights that are ternary already.
    packs_ternary: ClassVar[bool] = False
    #: Dtypes that its loaders also take for scales, where `convert` needs them to keep the values.
    other_scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = ()

    def __init__(self, inventory: Inventory, options: Options) -> None:
        self.inventory, self.graph, self.options = inventory, inventory.graph, options
        self.scale_dtype: torch.dtype = TORCH_DTYPES[inventory.dtype]
        #: What the user should know about this model in this format.
        self.notices: list[str] = []
        #: Whether a notice says that the runtime differs from Transformers even on a short text.
        self.has_mismatch = False

    @cached_property
    def parameters(self) -> int:
        """Those that bits per weight are counted over."""
        return self.inventory.parameters

    @classmethod
    def why_no_mtp(cls, options: Options) -> str | None:
        return "multi-token-prediction block: dropped on request" if options.drop_mtp else cls.no_mtp

    @abstractmethod
    def codec(self, weight: Weight, scheme: Scheme) -> Codec: ...

    @abstractmethod
    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        """Name a codec's parts: of a matrix, of a run of a stack's experts or, with `splits_experts`, of `expert`."""

    def inputs(self, weight: Weight, scheme: Scheme) -> Activations | None:
        """How the runtime rounds a weight's inputs, if it does. Where that is calibrated, `pack` gets `input_scale`."""
        return None

    def fused(self, weight: Weight) -> str:
        """Weights with the same name here share their global scale and their inputs' scale."""
        return weight.name

    def pack_cache(self, weight: Weight, scales: Tensor) -> Tensors:
        """Name the FP8 scales [2] of the keys and values in a weight's block, if they are stored beside this weight."""
        return {}

    def cache_bytes(self, weight: Weight) -> int:
        return sum(tensor.nbytes for tensor in self.pack_cache(weight, torch.ones(2)).values())

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        """Of what `pack` adds to the codec's parts."""
        return 0

    def keep(self, weight: Weight, values: Tensor, expert: int | None) -> Tensors:
        """Likewise for values that stay in float."""
        return {weight.name: values.to(TORCH_DTYPES[self.float_dtype(weight)])}

    @abstractmethod
    def describe(self, contents: Contents) -> None:
        """Write config.json, and whatever else tells a loader what the tensors are."""

    def attach(self, weights: Weights) -> None:  # noqa: B027
        """Take the model's values, where writing needs more than each weight's own. `check_source` does this too."""

    def check_source(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> None:  # noqa: B027
        """Refuse, before the long work, what the headers could not show."""

    def runtimes(self) -> list[Runtime]:
        """The installed ones that a twin can be tried in, the usual one first."""
        return []

    def writer(self, folder: Path) -> Writer:
        return ShardWriter(folder, self.metadata)

    def rounds(self, weight: Weight) -> bool:
        """Whether a weight is of a kind that may be quantized."""
        return weight.roundable

    def unit(self, weight: Weight) -> str:
        """Weights with the same unit must share a scheme, because the runtime fuses them."""
        return weight.name

    def prefer_same_scheme(self, weight: Weight) -> str | None:
        """Another unit whose scheme this weight's should share, unless `--set` tells them apart."""
        return None

    def validate_request(self, schemes: Collection[Scheme]) -> None:  # noqa: B027
        """Learn which schemes were asked for by name or by width, and refuse a model that cannot have them."""

    def kept_by_default(self, weight: Weight, asked: Scheme | None) -> str | None:
        """Why `--bits`, or with None a budget, leaves in float a weight that `--set` could quantize."""
        return None

    def substitutes(self, legal: list[Scheme], asked: Scheme | None) -> list[Scheme]:
        """Those of a weight's schemes that may serve for the one asked for or, with None, under a budget."""
        return legal

    def schemes(self, weight: Weight) -> list[Scheme]:
        """The quantized schemes that the runtime accepts for a weight."""
        groups = [] if self.why_not_quantizable(weight) else [g for g in self.group_sizes if weight.shape[-1] % g == 0]
        return [Scheme(bits, group) for bits in self.bit_widths for group in groups]

    def candidates(self, weight: Weight) -> list[Scheme]:
        """Those that a budget chooses among."""
        return [scheme for scheme in self.schemes(weight) if not scheme.name]

    def why_not_quantizable(self, weight: Weight) -> str | None:
        """Why a weight has no quantized scheme, if it has none."""
        if not self.rounds(weight):
            return "it is not a weight matrix"
        if all(weight.shape[-1] % group for group in self.group_sizes):
            return f"no group size ({', '.join(map(str, self.group_sizes))}) divides its width of {weight.shape[-1]}"
        return None

    def may_float(self, weight: Weight) -> bool:
        return True

    def float_dtype(self, weight: Weight) -> str:
        return weight.dtype

    def narrows(self, weight: Weight) -> bool:
        return weight.dtype in FLOAT_DTYPES and DTYPE_BITS[self.float_dtype(weight)] < DTYPE_BITS[weight.dtype]

    def why_changed(self, weight: Weight) -> str | None:
        """How the format alters a weight that is not rounded, if it does."""
        dtype = self.float_dtype(weight)
        return f"{self.name} holds it in {dtype}" if dtype != weight.dtype else None

    def why_not(self, scheme: Scheme) -> str | None:
        """Why no weight can have a scheme, where there is more to say than the list of those that it can."""
        return "--to compressed-tensors has it" if scheme in NATIVE else None

    def rotates(self, weight: Weight) -> bool:
        return False

    def adopt_rotation(self, names: set[str], block: int) -> None:
        """Store these weights in the Hadamard basis that they are in already."""
        raise self.refuse(
            "its weights are rotated, and loaders would silently ignore that", "Use --to jang or --to float"
        )

    def basis(self, weight: Weight, scheme: Scheme, W: Tensor, H: Tensor | None) -> Basis | None:
        """The basis in which W [matrices, rows, columns] is rounded and stored, unless it is its own."""
        return None

    def nbytes(self, weight: Weight, scheme: Scheme) -> int:
        if scheme == FLOAT:
            return weight.parameters * DTYPE_BITS[self.float_dtype(weight)] // 8 + self.cache_bytes(weight)
        return (
            self.codec(weight, scheme).nbytes(weight.shape)
            + self.extra_bytes(weight, scheme)
            + self.cache_bytes(weight)
        )

    @cached_property
    def architecture(self) -> Any:
        return resolve_config(public_settings(self.inventory.config))

    def base_config(self) -> dict[str, Any]:
        return plain_config(self.inventory)

    def cautions(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        """For each runtime that must not load an output with these schemes, or not as it is: a sentence saying so."""
        return {}

    def requirements(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        """Map each runtime that loads an output with these schemes to a sentence that gives its least known version."""
        return {}

    def run_flags(self) -> tuple[str, ...]:
        """Return the arguments without which the runtime's command would compute something else than the source."""
        return ()

    def next_step(self, source: str, output: Path) -> str | None:
        """What the user must still do before the output runs."""
        return None

    def note_mismatch(self, notice: str) -> None:
        self.notices.append(notice)
        self.has_mismatch = True

    def refuse(self, reason: str, instead: str) -> BitwrightError:
        return BitwrightError(
            f"This {self.graph.model_type} model cannot be written as {self.name}: {reason}. {instead}."
        )


def plain_config(inventory: Inventory) -> dict[str, Any]:
    """The source's config, without its paths and whatever it says about tensors that an output does not have."""
    stale = ("quantization", "quantization_config", "compression_config", "hadamard", "jang_norms_pre_shifted")
    config: dict[str, Any] = public_settings(copy.deepcopy(inventory.config)) | {
        "model_type": inventory.graph.model_type
    }
    predicts = any(weight.role is Role.MTP for weight in inventory.weights.values())
    for place in (config, config.get("text_config") or {}):
        for key in stale:
            place.pop(key, None)
        place |= {key: 0 for key in MTP_COUNT if place.get(key) and not predicts}
    return config
