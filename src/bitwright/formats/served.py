"""What the formats for Transformers, vLLM and SGLang have in common."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

from bitwright.codecs.codec import Codec
from bitwright.codecs.scalar import Scalar
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Contents, Format
from bitwright.formats.fusion import fused_set
from bitwright.formats.options import Options
from bitwright.model.inventory import Inventory
from bitwright.model.roles import TOWERS, Role, layer_of
from bitwright.model.weight import Weight

WORD = 32


def _in_memory(weight: Weight) -> str:
    return f"{weight.fills[0].rpartition('.')[0]}.{weight.part}.weight" if weight.stacked else weight.fills[0]


class Served(Format):
    """Symmetric integers, each expert a linear of its own, and one scheme for whatever the servers fuse."""

    default_group = 128
    splits_experts = True
    #: Families whose experts its loader is known to drop or misread, with what happens.
    broken: ClassVar[dict[str, str]] = {"gpt_oss": "its loaders expect this family's experts in MXFP4"}

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        self.bit_widths = (2, 3, 4, 8) if options.low_bits else (4, 8)
        if options.low_bits:
            self.notices.append("Transformers runs 2 and 3 bits in this format, but vLLM and SGLang do not.")
        if self.graph.model_type in self.broken:
            raise self.refuse(
                self.broken[self.graph.model_type],
                f"Use --to {'mlx' if self.graph.model_type == 'gpt_oss' else 'autoround'}",
            )
        for weight in inventory.weights.values():
            if weight.stacked and (obstacle := self.obstacle(weight)):
                raise self.refuse(f"its loaders need packed experts, and for {weight.name} {obstacle}", "Use --to mlx")

    def obstacle(self, weight: Weight) -> str | None:
        if weight.role in (Role.EMBEDDING, Role.HEAD, Role.ROUTER):
            return f"{self.name} loaders expect the {weight.role} in float"
        if weight.roundable and weight.shape[-2] % WORD:
            return f"its {weight.shape[-2]} rows are not a multiple of {WORD}"
        return super().obstacle(weight)

    def why_not(self, scheme: Scheme) -> str | None:
        served = self.options.low_bits or scheme.name or scheme.bits not in (2, 3)
        return None if served else "vLLM and SGLang do not run it; --low-bits admits it for Transformers"

    def may_float(self, weight: Weight) -> bool:
        return not weight.stacked

    def unit(self, weight: Weight) -> str:
        return fused_set(weight.module) or weight.name

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        return Scalar(scheme.bits, scheme.group, self.scale_dtype, anchor=1 << (scheme.bits - 1))

    def module(self, weight: Weight, expert: int | None) -> str:
        return weight.module if expert is None else weight.expert_module(expert, numbered=False)

    def linears(self, contents: Contents) -> Iterator[tuple[Weight, str, Scheme]]:
        """Every matrix but the lookup tables, under each name that a loader knows it by. Experts give their parent."""
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            table = weight.role is Role.EMBEDDING or (weight.role in TOWERS and "embed" in weight.part)
            if weight.stacked or (
                len(weight.shape) == 2 and name.endswith(".weight") and not table and weight.role is not Role.MTP
            ):
                for spelling in dict.fromkeys((_in_memory(weight), name)):
                    module = spelling.removesuffix(".weight")
                    yield weight, module.rpartition(".")[0] if weight.stacked else module, scheme

    def mtp_patterns(self) -> list[str]:
        names = [weight.name for weight in self.inventory.weights.values() if weight.role is Role.MTP]
        blocks = (
            f"{self.graph.blocks}.{layer_of(n)}" if n.startswith(self.graph.blocks) else n.partition("mtp")[0] + "mtp"
            for n in names
        )
        return [
            rf"^{re.escape(block)}.*$" if block.endswith("mtp") else rf"^{re.escape(block)}\..*$"
            for block in dict.fromkeys(blocks)
        ]

    def commonest(self, contents: Contents) -> Scheme | None:
        parameters: Counter[Scheme] = Counter()
        for weight, _, scheme in self.linears(contents):
            parameters[scheme] += weight.parameters
        del parameters[FLOAT]
        return next((scheme for scheme, _ in parameters.most_common()), None)
