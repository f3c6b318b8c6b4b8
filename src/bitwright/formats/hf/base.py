"""What the formats for Transformers, vLLM and SGLang have in common."""

import copy
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

import torch

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scalar import Scalar
from bitwright.codecs.scheme import FLOAT, NATIVE, Scheme
from bitwright.formats.base import Contents, Format
from bitwright.formats.hf.fusion import fused_set, served_names
from bitwright.formats.hf.vllm import (
    MARLIN_BITS,
    RELEASES,
    SGLANG,
    TRANSFORMERS,
    VLLM,
    Shards,
    humming_widths,
    sglang_lacks,
    vllm_memory,
)
from bitwright.formats.memory import RuntimeMemory
from bitwright.formats.options import Options
from bitwright.model.graph.meta_model import build_meta_model
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.trace import Graph
from bitwright.model.weights.binding import with_nested_tower
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import NUMBERED, Weight
from bitwright.store.tensors import TORCH_DTYPES

WORD = 32
#: The value of a setting that only Transformers reads. It fails on it, and quotes up to 50 characters.
NOT_FOR_TRANSFORMERS = "Transformers misreads this model; see README.md"


def as_one(names: list[str]) -> str | None:
    """A pattern for a module's names, where the first is so unlike the stored one that alone it looks like a slip."""
    alike = any(name.startswith(names[0]) for name in (names[-1], names[-1].replace(".block_sparse_moe.", ".mlp.")))
    return None if alike else f"^(?:{'|'.join(map(re.escape, names))})$"


class ServingFormat(Format):
    """Symmetric grids, each expert a linear of its own, and one scheme for whatever the servers fuse."""

    takes_options = frozenset({"hardware", "tensor_parallel"})
    bit_widths = (2, 3, 4, 5, 6, 7, 8)
    default_group = 128
    splits_experts = True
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
        self.for_servers = bool(options.hardware or options.tensor_parallel)
        self._waiting: Tensors = {}
        #: The schemes that were asked for, or once there is a plan, those that it has.
        self.expected: set[Scheme] = set()
        #: The parameters that Transformers would make from other stored tensors, but for this format's loader.
        self._unconverted = [name for name, found in inventory.conversions.items() if self.drops(found.rule)]
        self._unpackable = self.unpackable(self.graph, model := build_meta_model(inventory.config))
        self._tables = {f"{name}.weight" for name, own in model.named_modules() if isinstance(own, torch.nn.Embedding)}
        blocks = [w for w in inventory.weights.values() if w.quantizable and w.layer is not None and not w.is_table]
        self._stacks = {(w.layer, w.shape[1:]): w for w in blocks if w.stacked}
        stuck = [w for w in blocks if w.fills[0] in self._unpackable]
        #: A weight that must be packed though Transformers cannot take it so, and why.
        self._stuck: tuple[Weight, str] | None = None
        if any(w.stacked for w in stuck) or 2 * sum(w.parameters for w in stuck) > sum(w.parameters for w in blocks):
            weight = max(stuck, key=lambda weight: (weight.stacked, weight.parameters))
            self._stuck, self._unpackable = (weight, self._unpackable[weight.fills[0]]), {}

    @property
    def _rearranged(self) -> list[str]:
        """The parameters that are stored as Transformers holds them, and not under their published names."""
        named_experts = self._stacks and self.expected & set(NATIVE)
        return [] if self.for_servers or self._stuck or named_experts else self._unconverted

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype that config.json asks loaders to compute in."""
        return TORCH_DTYPES[self.inventory.dtype]

    def base_config(self) -> dict[str, Any]:
        """SGLang computes in float16 where no dtype is stated, so one always is."""
        config = super().base_config()
        if not (config.get("dtype") or config.get("torch_dtype")):
            config["dtype"] = str(self.compute_dtype).removeprefix("torch.")
        return config

    def validate_request(self, schemes: Collection[Scheme]) -> None:
        self.expected = set(schemes)
        if self._stuck and not (self.for_servers or set(schemes) & set(NATIVE)):
            (weight, reason), kinds = self._stuck, ServingFormat.__subclasses__()
            limits = {kind.name: kind.unpackable(self.graph, build_meta_model(self.inventory.config)) for kind in kinds}
            able = next((name for name, own in limits.items() if weight.fills[0] not in own), "mlx")
            raise self.refuse(f"{weight.name} must be packed, but {reason}", f"Use --to {able}, or --hardware for vLLM")
        if stack := next((weight for weight in self._stacks.values() if not self.schemes(weight)), None):
            instead = "Give a smaller --tensor-parallel" if self.shards.ways > 1 else "Use --to mlx"
            raise self.refuse(f"{stack.name} must be packed, but {self.why_not_quantizable(stack)}", instead)

    @staticmethod
    @abstractmethod
    def unpackable(graph: Graph, model: Any) -> dict[str, str]:
        """The parameters of a skeleton that the loader cannot take packed, each with the reason."""

    @abstractmethod
    def drops(self, rule: Any) -> bool:
        """Whether the loader disables a rule of Transformers, whose result must then be stored instead."""

    def why_not_quantizable(self, weight: Weight) -> str | None:
        if reason := self.kept_by_loaders(weight):
            return reason
        if self.shards.ways > 1 and all(self.shards.columns(weight) % group for group in self.group_sizes):
            return f"no group size divides the {self.shards.columns(weight):g} columns that each GPU would hold"
        return super().why_not_quantizable(weight)

    def kept_by_loaders(self, weight: Weight) -> str | None:
        """Why a weight stays in float whatever the scheme."""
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
        return False

    def schemes(self, weight: Weight) -> list[Scheme]:
        """vLLM looks up only codes that do not cross words."""
        legal = (scheme for scheme in super().schemes(weight) if self.shards.columns(weight) % scheme.group == 0)
        return [scheme for scheme in legal if not (weight.is_table and WORD % scheme.bits)]

    def candidates(self, weight: Weight) -> list[Scheme]:
        widths = self.bit_widths if self.options.hardware else (*MARLIN_BITS, *(2, 3) * self.options.low_bits)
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
        """SGLang loads a shared expert of the routed ones' shape as one more of them, unless it has a gate."""
        gated = f"{weight.module.rpartition('.')[0]}_gate.weight" in self.inventory.weights
        shared = weight.role is Role.SHARED_EXPERT and weight.quantizable and not gated
        return self._stacks.get((weight.layer, weight.shape)) if shared else None

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        """Marlin with 8-bit activations, which older releases of vLLM offer, misreads a negative scale."""
        anchor = 1 << (scheme.bits - 1)
        return Scalar(scheme.bits, scheme.group, self.scale_dtype, anchor=anchor, signed=not self.for_servers)

    def stored(self, weight: Weight) -> str:
        return with_nested_tower(self.graph, weight.published or weight.name)

    def module(self, weight: Weight, expert: int | None, *, numbered: bool = False) -> str:
        parent, _, part = (module := self.stored(weight).removesuffix(".weight")).rpartition(".")
        return module if expert is None else f"{parent}.{expert}.{NUMBERED[part] if numbered else part}"

    def keep(self, weight: Weight, values: torch.Tensor, expert: int | None) -> Tensors:
        if not weight.fills or weight.fills[0] not in self._rearranged:
            return {self.stored(weight): values}
        name, self._waiting[weight.sources[0]] = weight.fills[0], values
        rule, patterns, sources = copy.deepcopy(self.inventory.conversions[name])
        if not self._waiting.keys() >= set(sources):
            return {}
        for source, pattern in zip(sources, patterns, strict=True):
            rule.add_tensor(name, source, pattern, self._waiting.pop(source))
        found = rule.convert(name, model=build_meta_model(self.inventory.config), config=self.architecture)
        return {own: value[0] if isinstance(value, list) else value for own, value in found.items()}

    def linears(self, contents: Contents) -> Iterator[tuple[Weight, list[str], Scheme]]:
        """Every matrix but the lookup tables, with its names in memory, then on disk. Experts give their parent."""
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            own = [n for n in weight.fills if n.endswith(".weight") and len(self.graph.shapes[n]) == 2]
            if weight.stacked:
                own = [weight.fills[0], self.module(weight, None)]
            elif own and own[0] not in self._rearranged:
                own.append(self.stored(weight))
            if own and own[0] not in self._tables and weight.role is not Role.EMBEDDING:
                yield weight, list(dict.fromkeys(name.rpartition(".")[0] for name in own)), scheme

    def served_names(self, weight: Weight, names: list[str]) -> list[str]:
        """SGLang looks for a fused linear's own name, and then takes the default before it tries the parts."""
        spellings = [] if weight.stacked else names[-1:] if weight.role in TOWERS else names
        return [other for name in spellings for other in served_names(name)]

    def mtp_patterns(self) -> list[str]:
        names = [weight.name for weight in self.inventory.weights.values() if weight.role is Role.MTP]
        blocks = (n.partition("mtp")[0] + "mtp" if "mtp" in n else re.sub(r"(?<=\d\.).*", "", n) for n in names)
        # SGLang runs a block that is numbered after the others as `model.decoder`.
        moved = "" if self.graph.blocks.startswith("model.decoder.") else r"|model\.decoder\."
        return [f"^(?:{re.escape(block)}{moved * ('mtp' not in block)}).*$" for block in dict.fromkeys(blocks)]

    def commonest(self, contents: Contents) -> Scheme | None:
        parameters: Counter[Scheme] = Counter()
        for weight, _, scheme in self.linears(contents):
            parameters[scheme] += weight.parameters
        del parameters[FLOAT]
        return next((scheme for scheme, _ in parameters.most_common()), None)

    def runtime_memory(self) -> RuntimeMemory:
        return vllm_memory(self.inventory, self.options)

    def cautions(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        said = {name: f"Do not load it in {name}: {why}." for name, why in self.misread_by(schemes).items() if why}
        if any(schemes[weight] != schemes[stack] for weight in schemes if (stack := self._merged_with(weight))):
            said.setdefault(SGLANG, "SGLang needs --disable-shared-experts-fusion: shared experts have other schemes.")
        return said

    def requirements(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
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
        if self._stuck:
            reasons[TRANSFORMERS] = self._stuck[1]
        if lacking := " or ".join(dict.fromkeys(sglang_lacks(schemes, self.options))):
            reasons[SGLANG] = f"it has no kernel for {lacking}"
        return reasons

    def must_stop_transformers(self, contents: Contents) -> bool:
        """Say whether config.json must make Transformers fail, since it might load these files and give nonsense."""
        schemes = {self.inventory.weights[name]: scheme for name, (scheme,) in contents.schemes.items()}
        return bool(self.misread_by(schemes)[TRANSFORMERS])
