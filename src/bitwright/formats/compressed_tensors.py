"""compressed-tensors' `pack-quantized` format."""

import re
from collections import defaultdict
from typing import Any

import torch

from bitwright.codecs.codec import Tensors
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Contents
from bitwright.formats.served import ServingFormat, as_one
from bitwright.model.graph import Graph
from bitwright.model.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.layout import CONFIG
from bitwright.textfiles import write_json

_FORMAT = "pack-quantized"
_SHAPE_BYTES = 16


class CompressedTensors(ServingFormat):
    name = "compressed-tensors"
    other_scale_dtypes = (torch.float16, torch.float32)

    @staticmethod
    def unpackable(graph: Graph, model: Any) -> dict[str, str]:
        if any(len(rule.target_patterns) > 1 and CompressedTensors.drops(rule) for rule in graph.conversions):
            return dict.fromkeys(graph.shapes, "Transformers fails in this format if it has a rule to split a weight")
        names = {own: f"{name}.weight" for name, own in model.to("meta").named_modules()}
        absent, reasons = {own: own._parameters.pop("weight") for own in names if isinstance(own, torch.nn.Linear)}, {}
        for own in names:
            own._is_hf_initialized = False
        while not model._is_hf_initialized:
            try:
                model.initialize_weights()  # as after loading; it resumes where it failed
            except AttributeError as error:
                error.obj.weight = absent.pop(error.obj)  # type: ignore[attr-defined, call-overload]
                reasons[names[error.obj]] = "Transformers reads its weight on loading, and a packed linear has none"
        merged = any(".experts.*." in f".{key}" for rule in graph.conversions for key in rule.source_patterns)
        # Llama 4's, the only ones that scale their input, are rebuilt as linears for this format.
        lost = [experts.up for experts in graph.experts.values() if not (merged or experts.scales_input)]
        return reasons | dict.fromkeys(lost, "Transformers silently drops this family's packed experts")

    @staticmethod
    def drops(rule: Any) -> bool:
        """Transformers takes any rule for weights to be one for packed experts, and loses what is in float."""
        return all(pattern.endswith(".weight") for pattern in rule._original_source_patterns)

    def unit(self, weight: Weight) -> str:
        """Transformers decodes all of a model's experts with one scheme."""
        return "experts" if weight.stacked else super().unit(weight)

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        return _SHAPE_BYTES * weight.matrices

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        module = self.module(weight, expert, numbered=self.inventory.numbered_experts)
        return {
            f"{module}.weight_packed": parts["codes"].view(torch.int32),
            f"{module}.weight_scale": parts["scales"],
            f"{module}.weight_shape": torch.tensor(weight.shape[-2:]),
        }

    def describe(self, contents: Contents) -> None:
        targets: dict[Scheme, list[str]] = defaultdict(list)
        for weight, names, scheme in self.linears(contents):
            if weight.stacked:
                parents = (re.escape(name.split(".")[-2]) for name in names)
                names = [rf"re:.*\.{own}\.experts\.\d+\.(gate_proj|up_proj|down_proj|w[123])$" for own in parents]
            targets[scheme] += [f"re:{one}", names[-1]] if scheme == FLOAT and (one := as_one(names)) else names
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
    weights = {"num_bits": scheme.bits, "type": "int", "symmetric": True, "strategy": "group"}
    weights["group_size"] = scheme.group
    return {"targets": list(dict.fromkeys(targets)), "format": _FORMAT, "weights": weights}
