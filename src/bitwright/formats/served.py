"""What the formats for Transformers, vLLM and SGLang have in common."""

import copy
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scalar import Scalar
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Contents, Format
from bitwright.formats.fusion import fused_set
from bitwright.formats.options import Options
from bitwright.model.graph import Graph
from bitwright.model.inventory import Inventory
from bitwright.model.roles import Role
from bitwright.model.skeleton import build_skeleton
from bitwright.model.weight import NUMBERED, Weight

WORD = 32


def as_one(names: list[str]) -> str | None:
    """A pattern for a module's names, where the first is so unlike the stored one that alone it looks like a slip."""
    alike = any(name.startswith(names[0]) for name in (names[-1], names[-1].replace(".block_sparse_moe.", ".mlp.")))
    return None if alike else f"^(?:{'|'.join(map(re.escape, names))})$"


class ServingFormat(Format):
    """Symmetric integers, each expert a linear of its own, and one scheme for whatever the servers fuse."""

    default_group = 128
    splits_experts = True
    fixed_scale_dtype: torch.dtype | None = None

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        self.bit_widths = (2, 3, 4, 8) if options.low_bits else (4, 8)
        self.scale_dtype = self.fixed_scale_dtype or self.scale_dtype
        if options.low_bits:
            self.notices.append("Transformers runs 2 and 3 bits in this format, but vLLM and SGLang do not.")
        self._waiting: Tensors = {}
        self._rearranged = [name for name, found in inventory.conversions.items() if self.drops(found.rule)]
        self.notices += [f"vLLM and SGLang may not know {n}, which Transformers needs." for n in self._rearranged[:1]]
        self._unpackable = self.unpackable(self.graph, model := build_skeleton(inventory.config))
        self._tables = {f"{name}.weight" for name, own in model.named_modules() if isinstance(own, torch.nn.Embedding)}
        blocks = [w for w in inventory.weights.values() if w.quantizable and w.layer is not None and not w.is_table]
        stuck = [w for w in blocks if w.fills[0] in self._unpackable or (w.stacked and self.obstacle(w))]
        if any(w.stacked for w in stuck) or 2 * sum(w.parameters for w in stuck) > sum(w.parameters for w in blocks):
            weight = max(stuck, key=lambda weight: (weight.stacked, weight.parameters))
            kinds = ServingFormat.__subclasses__() if weight.fills[0] in self._unpackable else []
            limits = {kind.name: kind.unpackable(self.graph, build_skeleton(inventory.config)) for kind in kinds}
            able = next((name for name, own in limits.items() if weight.fills[0] not in own), "mlx")
            raise self.refuse(f"{weight.name} must be packed, but {self.obstacle(weight)}", f"Use --to {able}")

    @staticmethod
    @abstractmethod
    def unpackable(graph: Graph, model: Any) -> dict[str, str]:
        """The parameters of a skeleton that the loader cannot take packed, each with the reason."""

    @abstractmethod
    def drops(self, rule: Any) -> bool:
        """Whether the loader disables a rule of Transformers, whose result must then be stored instead."""

    def obstacle(self, weight: Weight) -> str | None:
        if weight.role in (Role.EMBEDDING, Role.HEAD, Role.ROUTER):
            return f"{self.name} loaders expect the {weight.role} in float"
        if weight.roundable and weight.fills[0] in self.inventory.conversions:
            return "Transformers joins or splits it on loading, which it cannot do to a packed tensor"
        if weight.roundable and weight.shape[-2] % WORD:
            return f"its {weight.shape[-2]} rows are not a multiple of {WORD}"
        return super().obstacle(weight) or self._unpackable.get(weight.fills[0])

    def why_not(self, scheme: Scheme) -> str | None:
        served = self.options.low_bits or scheme.name or scheme.bits not in (2, 3)
        return None if served else "vLLM and SGLang do not run it; --low-bits admits it for Transformers"

    def may_float(self, weight: Weight) -> bool:
        return not weight.stacked

    def unit(self, weight: Weight) -> str:
        return fused_set(weight.module) or weight.name

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        return Scalar(scheme.bits, scheme.group, self.scale_dtype, anchor=1 << (scheme.bits - 1))

    def stored(self, weight: Weight) -> str:
        """Its published name, but for Gemma 3, whose files are in use under the graph's."""
        return weight.name if self.graph.model_type == "gemma3" else weight.published or weight.name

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
        found = rule.convert(name, model=build_skeleton(self.inventory.config), config=self.architecture)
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

    def mtp_patterns(self) -> list[str]:
        names = [weight.name for weight in self.inventory.weights.values() if weight.role is Role.MTP]
        blocks = (n.partition("mtp")[0] + "mtp" if "mtp" in n else re.sub(r"(?<=\d\.).*", "", n) for n in names)
        return [f"^{re.escape(block)}.*$" for block in dict.fromkeys(blocks)]

    def commonest(self, contents: Contents) -> Scheme | None:
        parameters: Counter[Scheme] = Counter()
        for weight, _, scheme in self.linears(contents):
            parameters[scheme] += weight.parameters
        del parameters[FLOAT]
        return next((scheme for scheme, _ in parameters.most_common()), None)
