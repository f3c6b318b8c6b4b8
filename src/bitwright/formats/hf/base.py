"""What the formats for Transformers, vLLM and SGLang have in common."""

import copy
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scalar import Scalar
from bitwright.codecs.scheme import FLOAT, NATIVE, Scheme
from bitwright.formats.base import Contents, Format
from bitwright.formats.hf.fusion import fused_set, served_names
from bitwright.formats.hf.vllm import (
    MARLIN_BITS,
    NO_SHARED_FUSION,
    RELEASES,
    Shards,
    humming_widths,
    sglang_lacks,
    vllm_memory,
)
from bitwright.formats.memory import RuntimeMemory
from bitwright.formats.options import Options
from bitwright.formats.targets import SGLANG, TRANSFORMERS, VLLM
from bitwright.model.graph.meta_model import build_meta_model
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.trace import Graph
from bitwright.model.weights.binding import with_nested_tower
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import NUMBERED, Weight
from bitwright.store.tensors import TORCH_DTYPES

#: The bits of the words that integer codes are packed in.
WORD = 32
#: The value of a setting that only Transformers reads. It fails on it, and quotes up to 50 characters.
NOT_FOR_TRANSFORMERS = "Transformers misreads this model; see README.md"
_NO_SHARED_FUSION = f"SGLang needs {NO_SHARED_FUSION}: shared experts have other schemes."


def float_pattern(names: list[str]) -> str | None:
    """Return one regex for all of a module's names, or None if they can simply be listed.

    The regex is for a name in memory that is so unlike the stored one that, listed alone, it looks like a mistake.
    """
    in_memory = names[0]
    stored = names[-1]
    if stored.startswith(in_memory) or stored.replace(".block_sparse_moe.", ".mlp.").startswith(in_memory):
        return None
    return f"^(?:{'|'.join(map(re.escape, names))})$"


class _Unloadable(NamedTuple):
    """A weight that must be packed although Transformers cannot load it so."""

    weight: Weight
    reason: str


class ServingFormat(Format):
    """A format with symmetric grids, each expert as a linear of its own, and one scheme for whatever servers fuse.

    Transformers and the servers do not always accept the same files. Transformers comes first unless `for_servers`
    is set, and `misread_by` says which runtime an output does not suit.
    """

    bit_widths = (2, 3, 4, 5, 6, 7, 8)
    default_group = 128
    splits_experts = True
    #: The dtype of the scales, in a format where it is not the model's.
    fixed_scale_dtype: torch.dtype | None = None
    #: The package through which Transformers loads the format, with its oldest release known to work.
    package: ClassVar[str]

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        self.scale_dtype = self.fixed_scale_dtype or self.scale_dtype
        self.shards = Shards(inventory, options.tensor_parallel or 1)
        if options.tensor_parallel and not self.shards.even:
            heads = f"its {self.shards.heads} heads, with {self.shards.key_heads} of keys,"
            raise self.refuse(f"{heads} do not split {self.shards.ways} ways", "Give another --tensor-parallel")
        #: Whether a server comes first where no file can suit both it and Transformers.
        self.for_servers = bool(options.hardware or options.tensor_parallel or options.runtime in (VLLM, SGLANG))
        #: The schemes that were asked for, or once there is a plan, those that it has.
        self.expected: frozenset[Scheme] = frozenset()
        #: The parameters that Transformers would make from other stored tensors, but for this format's loader.
        self._unconverted = [name for name, conversion in inventory.conversions.items() if self.drops(conversion.rule)]

        model = build_meta_model(inventory.config)
        self._unpackable = self.unpackable(self.graph, model)
        self._tables = {
            f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)
        }
        block_weights = [
            weight
            for weight in inventory.weights.values()
            if weight.quantizable and weight.layer is not None and not weight.is_table
        ]
        #: The stacks of routed experts, by their layer and the shape of one expert's matrix.
        self._stacks = {(weight.layer, weight.shape[1:]): weight for weight in block_weights if weight.stacked}
        self._unloadable = self._find_unloadable(block_weights)
        if self._unloadable:  # Only servers can load the output, so Transformers' limits no longer matter.
            self._unpackable = {}

    def _find_unloadable(self, block_weights: list[Weight]) -> _Unloadable | None:
        """Return a weight that Transformers needs in float, if such weights include experts or most parameters."""
        unpackable = [weight for weight in block_weights if weight.fills[0] in self._unpackable]
        has_experts = any(weight.stacked for weight in unpackable)
        in_float = sum(weight.parameters for weight in unpackable)
        if not has_experts and 2 * in_float <= sum(weight.parameters for weight in block_weights):
            return None
        largest = max(unpackable, key=lambda weight: (weight.stacked, weight.parameters))
        return _Unloadable(largest, self._unpackable[largest.fills[0]])

    @property
    def _rearranged(self) -> list[str]:
        """The parameters that are stored as Transformers holds them, and not under their published names."""
        has_native_experts = self._stacks and self.expected & set(NATIVE)
        if self.for_servers or self._unloadable or has_native_experts:
            return []
        return self._unconverted

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype that config.json asks loaders to compute in."""
        return TORCH_DTYPES[self.inventory.dtype]

    def base_config(self) -> dict[str, Any]:
        """Return the config with its dtype stated, since SGLang computes in float16 where none is."""
        config = super().base_config()
        if not (config.get("dtype") or config.get("torch_dtype")):
            config["dtype"] = str(self.compute_dtype).removeprefix("torch.")
        return config

    def for_schemes(self, schemes: Collection[Scheme]) -> Self:
        target = self._replace(expected=frozenset(schemes))
        target._check_packable()
        return target

    def _check_packable(self) -> None:
        """Refuse a model whose experts cannot be packed, or that only servers could load if none was asked for."""
        if self._unloadable and not self._is_meant_for_servers:
            weight, reason = self._unloadable
            instead = f"Use --to {self._format_that_packs(weight)}, or --hardware for vLLM"
            raise self.refuse(f"{weight.name} must be packed, but {reason}", instead)
        for stack in self._stacks.values():
            if not self.schemes(stack):
                instead = "Give a smaller --tensor-parallel" if self.shards.ways > 1 else "Use --to mlx"
                raise self.refuse(f"{stack.name} must be packed, but {self.why_not_quantizable(stack)}", instead)

    @property
    def _is_meant_for_servers(self) -> bool:
        """Whether the user named a server's hardware, or asked for a type that GPUs multiply as it is."""
        return self.for_servers or bool(self.expected & set(NATIVE))

    def _format_that_packs(self, weight: Weight) -> str:
        """Name a serving format in which Transformers loads this weight packed, or else MLX."""
        for format_class in ServingFormat.__subclasses__():
            if weight.fills[0] not in format_class.unpackable(self.graph, build_meta_model(self.inventory.config)):
                return format_class.name
        return "mlx"

    @staticmethod
    @abstractmethod
    def unpackable(graph: Graph, model: Any) -> dict[str, str]:
        """Map each parameter of a meta model that the loader cannot take packed to the reason."""

    @abstractmethod
    def drops(self, rule: Any) -> bool:
        """Say whether the loader disables a conversion rule of Transformers, whose result must then be stored."""

    def why_not_quantizable(self, weight: Weight) -> str | None:
        if reason := self.kept_by_loaders(weight):
            return reason
        if self.shards.ways > 1 and all(self.shards.columns(weight) % group for group in self.group_sizes):
            return f"no group size divides the {self.shards.columns(weight):g} columns that each GPU would hold"
        return super().why_not_quantizable(weight)

    def kept_by_loaders(self, weight: Weight) -> str | None:
        """Return the reason why the loaders need a weight in float whatever the scheme, if they do."""
        if not weight.roundable:
            return super().why_not_quantizable(weight)
        if weight.role is Role.EMBEDDING and self.inventory.tied:
            return f"{self.name} loaders expect a tied embedding in float"
        if weight.role is Role.ROUTER or (weight.role is Role.EMBEDDING and not self.packs_embedding):
            return f"{self.name} loaders expect the {weight.role} in float"
        if weight.fills[0] in self.inventory.conversions:
            return "Transformers joins or splits it on loading, which it cannot do to a packed tensor"
        if weight.shape[-2] % WORD:
            return f"its {weight.shape[-2]} rows are not a multiple of {WORD}"
        return self._unpackable.get(weight.fills[0])

    @property
    def packs_embedding(self) -> bool:
        """Whether the format can hold this model's embedding quantized."""
        return False

    def schemes(self, weight: Weight) -> list[Scheme]:
        """List the integer schemes whose groups divide the columns on each GPU."""
        legal = [scheme for scheme in super().schemes(weight) if self.shards.columns(weight) % scheme.group == 0]
        if weight.is_table:  # vLLM looks up only codes that do not cross words.
            return [scheme for scheme in legal if WORD % scheme.bits == 0]
        return legal

    def candidates(self, weight: Weight) -> list[Scheme]:
        """List Marlin's widths, with 2 and 3 bits under `--low-bits`, or every width under `--hardware`."""
        widths: tuple[int, ...] = MARLIN_BITS
        if self.options.hardware:
            widths = self.bit_widths
        elif self.options.low_bits:
            widths = (*MARLIN_BITS, 2, 3)
        return [scheme for scheme in super().candidates(weight) if scheme.bits in widths]

    def kept_by_default(self, weight: Weight, asked: Scheme | None) -> str | None:
        if weight.role is Role.EMBEDDING:
            return "only vLLM takes a quantized embedding; --set quantizes it"
        if weight.role is Role.HEAD and (asked in NATIVE or not self.options.hardware):
            return "the head is quantized by --set, or with --hardware by a budget or a width"
        return None

    def may_float(self, weight: Weight) -> bool:
        return not weight.stacked

    def unit(self, weight: Weight) -> str:
        return self.fused(weight)

    def fused(self, weight: Weight) -> str:
        return fused_set(weight.module) or weight.name

    def prefer_same_scheme(self, weight: Weight) -> str | None:
        stack = self._merged_with(weight)
        return self.unit(stack) if stack else None

    def _merged_with(self, weight: Weight) -> Weight | None:
        """Return the stack of routed experts to which SGLang would add a shared expert's weight, if any.

        SGLang loads a shared expert of the routed ones' shape as one more of them, unless it has a gate.
        """
        gated = f"{weight.module.rpartition('.')[0]}_gate.weight" in self.inventory.weights
        shared = weight.role is Role.SHARED_EXPERT and weight.quantizable and not gated
        return self._stacks.get((weight.layer, weight.shape)) if shared else None

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        """Return a symmetric grid, with only positive scales if the output is for servers."""
        # Marlin with 8-bit activations, which older releases of vLLM offer, misreads a negative scale.
        zero_point = 1 << (scheme.bits - 1)
        return Scalar(scheme.bits, scheme.group, self.scale_dtype, zero_point=zero_point, signed=not self.for_servers)

    def stored(self, weight: Weight) -> str:
        """Return the name under which a weight is stored, which is the one that the model's makers publish."""
        return with_nested_tower(self.graph, weight.published or weight.name)

    def module(self, weight: Weight, expert: int | None, *, numbered: bool = False) -> str:
        """Return the stored name of a weight's module, or of one expert's. `numbered` experts are w1, w2 and w3."""
        module = self.stored(weight).removesuffix(".weight")
        if expert is None:
            return module
        parent, _, part = module.rpartition(".")
        return f"{parent}.{expert}.{NUMBERED[part] if numbered else part}"

    def keep(self, weight: Weight, values: torch.Tensor, expert: int | None) -> Tensors:
        """Return a float weight that is stored on its own. One that is joined to others needs a `keeper`."""
        waiting: Tensors = {}
        tensors = self._keep_or_hold(waiting, weight, values)
        assert not waiting, f"{weight.name} is stored together with other weights"
        return tensors

    def keeper(self) -> Callable[[Weight, torch.Tensor], Tensors]:
        return partial(self._keep_or_hold, {})

    def _keep_or_hold(self, waiting: Tensors, weight: Weight, values: torch.Tensor) -> Tensors:
        """Return a float weight as it is published or, if the loader would not convert it, as Transformers holds it.

        A conversion may join several tensors. They stay in `waiting`, and nothing is returned until the last has come.
        """
        if not weight.fills or weight.fills[0] not in self._rearranged:
            return {self.stored(weight): values}
        parameter = weight.fills[0]
        waiting[weight.sources[0]] = values
        rule, patterns, sources = copy.deepcopy(self.inventory.conversions[parameter])
        if not waiting.keys() >= set(sources):
            return {}
        for source, pattern in zip(sources, patterns, strict=True):
            rule.add_tensor(parameter, source, pattern, waiting.pop(source))
        converted = rule.convert(parameter, model=build_meta_model(self.inventory.config), config=self.architecture)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def linears(self, contents: Contents) -> Iterator[tuple[Weight, list[str], Scheme]]:
        """Yield every matrix but the lookup tables, with its module's names and its scheme.

        The names in memory come first, and the stored one last. For experts, they are those of the parent module.
        """
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            parameters = [
                parameter
                for parameter in weight.fills
                if parameter.endswith(".weight") and len(self.graph.shapes[parameter]) == 2
            ]
            if weight.stacked:
                parameters = [weight.fills[0], self.module(weight, None)]
            elif parameters and parameters[0] not in self._rearranged:
                parameters.append(self.stored(weight))
            if parameters and parameters[0] not in self._tables and weight.role is not Role.EMBEDDING:
                modules = dict.fromkeys(parameter.rpartition(".")[0] for parameter in parameters)
                yield weight, list(modules), scheme

    def served_names(self, weight: Weight, names: list[str]) -> list[str]:
        """List the names that servers give a linear with these `names`, above all that of its fused set.

        SGLang looks for a fused linear's own name, and then takes the default before it tries the parts.
        """
        if weight.stacked:
            return []
        spellings = names[-1:] if weight.role in TOWERS else names
        return [served for name in spellings for served in served_names(name)]

    def mtp_patterns(self) -> list[str]:
        """List a regex for each multi-token-prediction block, which matches all of its modules."""
        prefixes = []
        for name, weight in self.inventory.weights.items():
            if weight.role is Role.MTP:
                prefixes.append(name.partition("mtp")[0] + "mtp" if "mtp" in name else re.sub(r"(?<=\d\.).*", "", name))
        patterns = []
        for prefix in dict.fromkeys(prefixes):
            spellings = re.escape(prefix)
            # SGLang runs a block that is numbered after the others as `model.decoder`.
            if "mtp" not in prefix and not self.graph.blocks.startswith("model.decoder."):
                spellings += r"|model\.decoder\."
            patterns.append(f"^(?:{spellings}).*$")
        return patterns

    def commonest(self, contents: Contents) -> Scheme | None:
        """Return the quantized scheme that most parameters of the linears have, or None if all are in float."""
        parameters: Counter[Scheme] = Counter()
        for weight, _, scheme in self.linears(contents):
            parameters[scheme] += weight.parameters
        del parameters[FLOAT]
        return next((scheme for scheme, _ in parameters.most_common()), None)

    def runtime_memory(self) -> RuntimeMemory:
        return vllm_memory(self.inventory, self.options)

    def cautions(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        cautions = {
            runtime: f"Do not load it in {runtime}: {reason}."
            for runtime, reason in self.misread_by(schemes).items()
            if reason
        }
        for weight, scheme in schemes.items():
            stack = self._merged_with(weight)
            if stack and schemes[stack] != scheme:
                cautions.setdefault(SGLANG, _NO_SHARED_FUSION)
        return cautions

    def why_not_in(self, runtime: str, schemes: Mapping[Weight, Scheme]) -> str | None:
        reason = self.misread_by(schemes)[runtime]
        return reason and f"{runtime} would not run it: {reason}."

    def requirements(self, schemes: Mapping[Weight, Scheme], *, is_split: bool = False) -> dict[str, str]:
        sentences = {
            TRANSFORMERS: f"Transformers {RELEASES[TRANSFORMERS]} and {self.package} are the oldest known to load it.",
            VLLM: f"vLLM {RELEASES[VLLM]} is the oldest release known to load it.",
            SGLANG: f"SGLang {RELEASES[SGLANG]} should load it, going by its source.",
        }
        if widths := humming_widths(schemes.values()):
            listed = ", ".join(map(str, widths))
            sentences[VLLM] += f" For its weights of {listed} bits, it needs Humming (the humming-kernels package)."
        if self.compute_dtype == torch.float32:
            sentences[SGLANG] += " Give it --dtype bfloat16, or it computes in float16, which may overflow."
        misread = self.misread_by(schemes)
        return {runtime: sentence for runtime, sentence in sentences.items() if not misread[runtime]}

    def misread_by(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str | None]:
        """Map each runtime to the reason why it fails on these schemes or gets them wrong, or to None."""
        reasons: dict[str, str | None] = dict.fromkeys(RELEASES)
        if self._rearranged:
            unknown = f"{self._rearranged[0]} is stored as Transformers needs it; quantize with --hardware to serve it"
            reasons |= dict.fromkeys((VLLM, SGLANG), unknown)
        elif self._unconverted:
            reasons[TRANSFORMERS] = f"it cannot make {self._unconverted[0]} from the tensors that servers need"
        if self._unloadable:
            reasons[TRANSFORMERS] = self._unloadable.reason
        if lacking := " or ".join(dict.fromkeys(sglang_lacks(schemes, self.options))):
            reasons[SGLANG] = f"it has no kernel for {lacking}"
        return reasons

    def must_stop_transformers(self, contents: Contents) -> bool:
        """Say whether config.json must make Transformers fail, since it might load these files and give nonsense."""
        schemes = {self.inventory.weights[name]: scheme for name, (scheme,) in contents.schemes.items()}
        return bool(self.misread_by(schemes)[TRANSFORMERS])
