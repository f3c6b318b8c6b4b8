"""The interface of an output format, in three parts, one for each kind of caller.

| Part          | Caller                     | Main methods                                                    |
|---------------|----------------------------|-----------------------------------------------------------------|
| `SchemeRules` | The allocator              | `rules`, which returns one `WeightRules` record for a weight    |
| `Exporter`    | Rounding and writing       | `codec`, `pack`, `keep`, `writer`, `describe`, and `nbytes`     |
| `RuntimeSpec` | `--fit`, the trial, a card | `runtime_memory`, `cautions`, `requirements`, `run_flags`       |

A format subclasses `Format`, which joins the three, and is listed in `registry.py` and `targets.py`.
"""

import copy
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import FrozenInstanceError, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from bitwright.codecs.activations import Activations
from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scheme import FLOAT, NATIVE, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.labels import Labels
from bitwright.formats.memory import RuntimeMemory
from bitwright.formats.options import Options
from bitwright.formats.read.model import Artifact
from bitwright.model.graph.meta_model import resolve_config
from bitwright.model.graph.roles import Role
from bitwright.model.graph.settings import MTP_COUNT
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.header import DTYPE_BITS, FLOAT_DTYPES
from bitwright.store.privacy import public_settings
from bitwright.store.readout import with_readout
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.store.writer import ShardWriter
from bitwright.text.tokenizer import Tokenizer

#: The keys of a source's config that describe how its own tensors are stored.
_STORAGE_KEYS = ("quantization", "quantization_config", "compression_config", "hadamard", "jang_norms_pre_shifted")


class Notice(NamedTuple):
    """Something that the user should know about a model in a format."""

    text: str
    #: Whether it says that the runtime differs from Transformers even on a short text.
    is_mismatch: bool = False


class _FrozenOnceMade(ABCMeta):
    """Marks each instance as frozen when its outermost constructor has returned."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instance = super().__call__(*args, **kwargs)
        instance._is_frozen = True
        return instance


class FormatBase(metaclass=_FrozenOnceMade):
    """What the three parts of a format share: its name, the model and the user's options."""

    name: ClassVar[str]
    #: Why multi-token-prediction blocks must be left out, where they must.
    no_mtp: ClassVar[str | None] = None
    #: Whether its runtimes also run embedders, rerankers and classifiers.
    takes_readouts: ClassVar[bool] = False
    _is_frozen = False

    def __init__(self, inventory: Inventory, options: Options) -> None:
        self.inventory = inventory
        self.graph = inventory.graph
        if inventory.readout and not self.takes_readouts:
            reason = "its runtimes are for generating text, and this model embeds, reranks or classifies it"
            raise self.refuse(reason, "Use --to gguf or --to compressed-tensors")
        self.options = options
        self.scale_dtype: torch.dtype = TORCH_DTYPES[inventory.dtype]
        #: What the user should know about this model in this format, as far as its headers show.
        self.notices: tuple[str, ...] = ()
        #: Whether a notice says that the runtime differs from Transformers even on a short text.
        self.has_mismatch = False

    if not TYPE_CHECKING:  # A type checker that saw `__setattr__` would accept any misspelt attribute.

        def __setattr__(self, name: str, value: object) -> None:
            self._refuse_change(name)
            super().__setattr__(name, value)

        def __delattr__(self, name: str) -> None:
            self._refuse_change(name)
            super().__delattr__(name)

    def _refuse_change(self, name: str) -> None:
        if self._is_frozen:
            raise FrozenInstanceError(f"{type(self).__name__}.{name} cannot change. Return a copy from `_replace`.")

    def _replace(self, **changes: object) -> Self:
        """Return a shallow copy with these attributes changed. What the constructor derived from them is kept."""
        assert all(hasattr(self, name) for name in changes)
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    @classmethod
    def for_source(cls, source: Artifact, inventory: Inventory, options: Options) -> Self:
        """Return the format for a model. Only GGUF needs more than the inventory, for a source that is one too."""
        return cls(inventory, options)

    def with_options(self, options: Options) -> Self:
        """Return the format of the same model under other options."""
        return type(self)(self.inventory, options)

    @cached_property
    def parameters(self) -> int:
        """The number of parameters that bits per weight are counted over."""
        return self.inventory.parameters

    @cached_property
    def architecture(self) -> Any:
        """Transformers' config object for the model, which has the defaults that config.json leaves out."""
        return resolve_config(public_settings(self.inventory.config))

    @classmethod
    def why_no_mtp(cls, options: Options) -> str | None:
        """Return the reason why the output has no multi-token-prediction blocks, or None if it keeps them."""
        if options.drop_mtp:
            return "multi-token-prediction block: dropped on request"
        return cls.no_mtp

    def refuse(self, reason: str, instead: str) -> BitwrightError:
        """Return the error which says why the model cannot be written in this format, and what to do instead."""
        return BitwrightError(
            f"This {self.graph.model_type} model cannot be written as {self.name}: {reason}. {instead}."
        )

    def _record_notices(self, notices: Iterable[Notice]) -> None:
        """Keep the notices that a constructor's checks of the model returned."""
        for notice in notices:
            self.notices += (notice.text,)
            self.has_mismatch |= notice.is_mismatch


# What the allocator asks.


@dataclass(frozen=True)
class WeightRules:
    """What a format allows for one weight."""

    #: Whether the weight is of a kind that may be quantized. A norm or a bias is not.
    is_roundable: bool
    #: The quantized schemes that the runtime accepts for it.
    schemes: tuple[Scheme, ...]
    #: Those of `schemes` that a budget chooses among.
    candidates: tuple[Scheme, ...]
    #: Weights with the same name here must share a scheme, because the runtime fuses them.
    fused_group: str
    #: Another fused group whose scheme the weight should share, unless `--set` tells them apart.
    preferred_group: str | None
    #: Whether the loaders also accept it in float.
    may_float: bool
    #: Why it has no quantized scheme, if it has none.
    why_float: str | None


class SchemeRules(FormatBase):
    """The part of a format that says which schemes each weight may have."""

    bit_widths: tuple[int, ...]
    group_sizes: tuple[int, ...] = (32, 64, 128)
    #: The group size of `--bits` and `--set` when none is named.
    default_group: int
    #: Whether each expert of a stack may have a scheme of its own.
    mixes_experts: ClassVar[bool] = False
    #: Whether a source is searched for weights that are ternary already.
    packs_ternary: ClassVar[bool] = False

    def rules(self, weight: Weight) -> WeightRules:
        """Return what the format allows for a weight. Its fused group is final only after `for_schemes`."""
        schemes = self.schemes(weight)
        return WeightRules(
            is_roundable=self.rounds(weight),
            schemes=tuple(schemes),
            candidates=tuple(self.candidates(weight)) if schemes else (),
            fused_group=self.unit(weight),
            preferred_group=self.prefer_same_scheme(weight),
            may_float=self.may_float(weight),
            why_float=self.why_not_quantizable(weight),
        )

    # A format overrides the next methods, each of which fills one field of `WeightRules`.

    def rounds(self, weight: Weight) -> bool:
        """Say whether a weight is of a kind that may be quantized."""
        return weight.roundable

    def schemes(self, weight: Weight) -> list[Scheme]:
        """List the quantized schemes that the runtime accepts for a weight."""
        if self.why_not_quantizable(weight):
            return []
        groups = [group for group in self.group_sizes if weight.shape[-1] % group == 0]
        return [Scheme(bits, group) for bits in self.bit_widths for group in groups]

    def candidates(self, weight: Weight) -> list[Scheme]:
        """List the schemes that a budget chooses among. By default, a named type is used only on request."""
        return [scheme for scheme in self.schemes(weight) if not scheme.name]

    def unit(self, weight: Weight) -> str:
        """Return the name of a weight's fused group, all of whose weights must share a scheme."""
        return weight.name

    def prefer_same_scheme(self, weight: Weight) -> str | None:
        """Return the name of another fused group whose scheme a weight should share, if there is one."""
        return None

    def may_float(self, weight: Weight) -> bool:
        """Say whether the loaders accept a weight in float."""
        return True

    def why_not_quantizable(self, weight: Weight) -> str | None:
        """Return the reason why a weight has no quantized scheme, or None if it has some."""
        if not self.rounds(weight):
            return "it is not a weight matrix"
        width = weight.shape[-1]
        if all(width % group for group in self.group_sizes):
            return f"no group size ({', '.join(map(str, self.group_sizes))}) divides its width of {width}"
        return None

    # The next methods depend on the schemes that the user asked for. `asked` is None under a budget.

    def for_schemes(self, schemes: Collection[Scheme]) -> Self:
        """Return the format for the schemes that were asked for or planned, or refuse a model that cannot have them."""
        return self

    def request_notices(self) -> list[str]:
        """List the ways in which the output will differ from the schemes that `for_schemes` was given."""
        return []

    def kept_by_default(self, weight: Weight, asked: Scheme | None) -> str | None:
        """Return the reason why `--bits` or a budget leaves in float a weight that `--set` could quantize."""
        return None

    def substitutes(self, legal: list[Scheme], asked: Scheme | None) -> list[Scheme]:
        """List those of a weight's legal schemes that may serve for the one that was asked for."""
        return legal

    def why_not(self, scheme: Scheme) -> str | None:
        """Return the reason why no weight can have a scheme, if the list of legal ones does not explain it."""
        return "--to compressed-tensors has it" if scheme in NATIVE else None


# What rounding and writing call.


@dataclass(frozen=True)
class Outcome:
    """What became of one matrix, or of a tensor that is not a matrix."""

    scheme: str
    stored_as: tuple[str, ...]
    nbytes: int
    #: The calibration tokens that reached it. It is None where the values were kept, so that none were needed.
    tokens: int | None = None
    squared_error: float = 0.0
    squared_norm: float = 0.0
    loss: float | None = 0.0
    fallback: str | None = None
    #: Whether smoothing scaled its channels.
    smoothed: bool = False
    #: Whether it is a float that distillation has changed.
    refitted: bool = False


@dataclass(frozen=True)
class Contents:
    """An output whose weights and side files have been written, as `Exporter.describe` gets it."""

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


@dataclass(frozen=True)
class Description:
    """What `Exporter.describe` found out about an output."""

    #: What the user should know.
    notices: Sequence[str] = ()
    #: Left-out tensors that were put in a separate file, each with the reason.
    set_aside: Mapping[str, str] = field(default_factory=dict)
    #: Whether `--split` has put the language model in several files.
    is_split: bool = False


class Writer(Protocol):
    """Writes the tensors that `Exporter.pack` and `Exporter.keep` return into an output's files."""

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        """Write one weight's tensors, each given as pieces of its first axis."""

    def finish(self) -> None:
        """Complete the files after the last weight."""


class Exporter(FormatBase):
    """The part of a format that turns weights into files, and knows beforehand how many bytes each will take.

    A quantized weight is rounded in `basis`, on the grid of `codec`, and `pack` names the encoded parts. A float weight
    goes through `keep`. `writer` stores the tensors of both, and then `describe` writes the config.
    """

    #: The safetensors metadata that its loaders expect.
    metadata: ClassVar[dict[str, str]] = {"format": "pt"}
    #: Whether each expert of a stack has tensors of its own.
    splits_experts: ClassVar[bool] = False
    #: Dtypes that its loaders also take for scales, where `convert` needs them to keep the values.
    other_scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = ()

    # Before the work.

    def with_weights(self, weights: Weights) -> Self:
        """Return the format with the model's values, if writing a weight needs those of others."""
        return self

    def check_source(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> tuple[Self, list[str]]:
        """Refuse, before the long work, a source with a fault that its headers could not show.

        Returns:
            The format as `with_weights` gives it and as the values shape it, and what the user should know of them.
        """
        return self.with_weights(weights), []

    def as_served(self, weights: Weights) -> Weights:
        """Return the weights with any change that the runtime forces on them, apart from rounding."""
        return weights

    def with_scale_dtype(self, dtype: torch.dtype) -> Self:
        """Return the format with its scales in another dtype."""
        return self._replace(scale_dtype=dtype)

    def with_rotation(self, names: set[str], block: int) -> Self:
        """Return a format that stores these weights in the Hadamard basis that they are in, or refuse the model."""
        raise self.refuse(
            "its weights are rotated, and loaders would silently ignore that", "Use --to jang or --to float"
        )

    # A quantized weight.

    def rotates(self, weight: Weight) -> bool:
        """Say whether a weight is stored in a rotated basis when it is quantized."""
        return False

    def basis(self, weight: Weight, scheme: Scheme, W: Tensor, H: Tensor | None) -> Basis | None:
        """Return the basis in which W [matrices, rows, columns] is rounded and stored, or None to leave W as it is."""
        return None

    @abstractmethod
    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        """Return the number type that rounds and encodes a weight in a quantized scheme."""

    def inputs(self, weight: Weight, scheme: Scheme) -> Activations | None:
        """Return how the runtime rounds a weight's inputs, if it does. If that is calibrated, `pack` gets a scale."""
        return None

    def input_block(self, weight: Weight, scheme: Scheme) -> int | None:
        """Return how many of a weight's inputs share a step, if the runtime's kernels round them to 8 bits unasked."""
        return None

    def fused(self, weight: Weight) -> str:
        """Return the name of the set of weights that share their global scale and their `input_scale` with this one."""
        return weight.name

    @abstractmethod
    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        """Return a codec's encoded parts under the format's names and in its layout.

        The parts are those of a matrix, of a range of a stack's experts or, with `splits_experts`, of `expert`.
        """

    def pack_cache(self, weight: Weight, scales: Tensor) -> Tensors:
        """Name the FP8 scales [2] of the keys and values in a weight's block, if they are stored beside this weight."""
        return {}

    # A float weight.

    def float_dtype(self, weight: Weight) -> str:
        """Return the name of the dtype in which a weight is stored when it is not quantized."""
        return weight.dtype

    def narrows(self, weight: Weight) -> bool:
        """Say whether a float weight is stored with fewer bits than it has in the source."""
        return weight.dtype in FLOAT_DTYPES and DTYPE_BITS[self.float_dtype(weight)] < DTYPE_BITS[weight.dtype]

    def why_changed(self, weight: Weight) -> str | None:
        """Describe how the format alters a weight that is not quantized, or return None if it does not."""
        dtype = self.float_dtype(weight)
        return f"{self.name} holds it in {dtype}" if dtype != weight.dtype else None

    def keep(self, weight: Weight, values: Tensor, expert: int | None) -> Tensors:
        """Return the values of a weight that stays in float, under the format's names and in its layout."""
        return {weight.name: values.to(TORCH_DTYPES[self.float_dtype(weight)])}

    def keeper(self) -> Callable[[Weight, Tensor], Tensors]:
        """Return `keep` for the whole weights of one output. It may hold one back until those joined to it come."""
        return lambda weight, values: self.keep(weight, values, None)

    # The files.

    def writer(self, folder: Path) -> Writer:
        """Return a writer of the output's tensors."""
        return ShardWriter(folder, self.metadata)

    def base_config(self) -> dict[str, Any]:
        """Return the output's config, before anything about its quantization is added."""
        return plain_config(self.inventory)

    @abstractmethod
    def describe(self, contents: Contents) -> Description:
        """Write config.json, and whatever else tells a loader what the tensors are."""

    # Sizes.

    def nbytes(self, weight: Weight, scheme: Scheme) -> int:
        """Return exactly how many bytes of tensors are written for a weight in a scheme."""
        if scheme == FLOAT:
            stored = weight.parameters * DTYPE_BITS[self.float_dtype(weight)] // 8
        else:
            stored = self.codec(weight, scheme).nbytes(weight.shape) + self.extra_bytes(weight, scheme)
        return stored + self.cache_bytes(weight)

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        """Return the bytes that `pack` adds to the codec's parts."""
        return 0

    def cache_bytes(self, weight: Weight) -> int:
        """Return the bytes of the KV cache's scales that are stored beside a weight."""
        return sum(tensor.nbytes for tensor in self.pack_cache(weight, torch.ones(2)).values())


# What is said of the runtime.


@dataclass(frozen=True)
class Runtime:
    """An installed runtime, in which a tiny random model of the user's architecture can be tried."""

    #: llama.cpp, mlx-lm or mlx-vlm.
    name: str
    #: Makes the format that writes the tiny model for it.
    format: Callable[[Inventory, Options], "Format"]
    #: Whether it predates the release that the format is written for, so that a fault may be its own.
    is_old: Callable[[], bool]
    #: The release that messages name, if they name one.
    version: str = ""
    #: llama.cpp's shared library, if its build has one.
    library: Path | None = None
    #: Whether the model is refused unless this runtime, or another of its format's, passes the trial.
    must_pass: bool = False

    @property
    def title(self) -> str:
        """The name and the release, as messages give them."""
        return f"{self.name} {self.version}".strip()


class RuntimeSpec(FormatBase):
    """The part of a format that knows the programs which run its files."""

    def runtimes(self) -> list[Runtime]:
        """List the installed runtimes in which a tiny random model can be tried, the usual one first."""
        return []

    @abstractmethod
    def runtime_memory(self) -> RuntimeMemory:
        """Return how the runtime holds this model's KV cache, and the command that sets the cache up."""

    def check_context(self, tokens: int) -> None:
        """Refuse a context in which the runtime would compute something else than the source."""

    def default_context(self, tokens: int) -> int:
        """Return the longest context, up to `tokens`, that suits the runtime when the user asks for none."""
        return tokens

    def cautions(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        """Map each runtime that must not load an output with these schemes, or not as it is, to a warning."""
        return {}

    def why_not_in(self, runtime: str, schemes: Mapping[Weight, Scheme]) -> str | None:
        """Return a sentence on why a runtime would not run weights with these schemes, or None if it would.

        The schemes may be those of only some of the weights.
        """
        return self.cautions(schemes).get(runtime)

    def requirements(self, schemes: Mapping[Weight, Scheme], *, is_split: bool = False) -> dict[str, str]:
        """Map each runtime that loads an output with these schemes to a sentence that gives its least known version.

        An output `is_split` if `--split` has put its language model in several files.
        """
        return {}

    def run_flags(self, *, has_fitted_context: bool = False) -> tuple[str, ...]:
        """Return the arguments without which the runtime's command would compute something else than the source.

        With `has_fitted_context`, `--fit` has put a context in that command already.
        """
        return ()

    def next_step(self, source: str, output: Path) -> str | None:
        """Describe what the user must still do before the output runs, or return None if it is ready."""
        return None


class Format(SchemeRules, Exporter, RuntimeSpec):
    """An output format, applied to one model. Its constructor refuses a model that its runtimes cannot load.

    Its attributes cannot be set after that. A step that learns something returns the format to go on with:

    - `for_schemes` takes the schemes, which can change fused groups, stored names and flags.
    - `check_source` and `with_weights` take the model's values.
    - `with_rotation` and `with_scale_dtype` take over what `convert` finds in a quantized source.
    - `AutoRound.with_float16` takes the result of measuring the activations.
    """


def plain_config(inventory: Inventory) -> dict[str, Any]:
    """Return the source's config, without its paths and whatever it says about tensors that an output does not have."""
    config: dict[str, Any] = public_settings(copy.deepcopy(with_readout(inventory.config, None)))
    config["model_type"] = inventory.graph.model_type
    has_mtp = any(weight.role is Role.MTP for weight in inventory.weights.values())
    for section in (config, config.get("text_config") or {}):
        for key in _STORAGE_KEYS:
            section.pop(key, None)
        for key in MTP_COUNT:
            if section.get(key) and not has_mtp:
                section[key] = 0
    return config
