"""compressed-tensors' `pack-quantized` format."""

import re
from collections import defaultdict
from typing import Any, ClassVar

import torch

from bitwright.codecs.codec import Tensors
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Contents
from bitwright.formats.served import Served
from bitwright.model.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.layout import CONFIG
from bitwright.textfiles import write_json

_FORMAT = "pack-quantized"
_SHAPE_BYTES = 16


class CompressedTensors(Served):
    name = "compressed-tensors"
    other_scale_dtypes = (torch.float16, torch.float32)
    broken: ClassVar[dict[str, str]] = Served.broken | dict.fromkeys(
        ("granitemoe", "qwen3_vl_moe"), "Transformers silently drops this family's packed experts"
    )

    def module(self, weight: Weight, expert: int | None) -> str:
        return (
            weight.module if expert is None else weight.expert_module(expert, numbered=self.inventory.numbered_experts)
        )

    def unit(self, weight: Weight) -> str:
        """Transformers decodes all of a model's experts with one scheme."""
        return "experts" if weight.stacked else super().unit(weight)

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        return _SHAPE_BYTES * weight.matrices

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        module = self.module(weight, expert)
        return {
            f"{module}.weight_packed": parts["codes"].view(torch.int32),
            f"{module}.weight_scale": parts["scales"],
            f"{module}.weight_shape": torch.tensor(weight.shape[-2:]),
        }

    def describe(self, contents: Contents) -> None:
        targets: dict[Scheme, list[str]] = defaultdict(list)
        for weight, module, scheme in self.linears(contents):
            parent = re.escape(module.rpartition(".")[0].rpartition(".")[2])
            targets[scheme].append(
                rf"re:.*\.{parent}\.experts\.\d+\.(gate_proj|up_proj|down_proj|w[123])$" if weight.stacked else module
            )
        ignored = [*targets.pop(FLOAT, ()), self.graph.head.removesuffix(".weight")]
        config, default = self.base_config(), self.commonest(contents)
        if default:
            # The class name comes last in precedence, so it covers only what no other group names.
            targets[default] = [target for target in targets[default] if target.startswith("re:")] + ["Linear"]
            config["quantization_config"] = {
                "quant_method": "compressed-tensors",
                "format": _FORMAT,
                "quantization_status": "compressed",
                "ignore": [*dict.fromkeys(ignored), *(f"re:{pattern}" for pattern in self.mtp_patterns())],
                "config_groups": {f"group_{i}": _group(*pair) for i, pair in enumerate(sorted(targets.items()))},
            }
        write_json(contents.folder / CONFIG, config)


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    weights = {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": scheme.group,
    }
    return {"targets": list(dict.fromkeys(targets)), "format": _FORMAT, "weights": weights}
