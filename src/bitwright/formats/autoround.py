"""AutoRound's `auto_round:auto_gptq` packing."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from bitwright.codecs.codec import Tensors
from bitwright.codecs.packing import pack_bits
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Contents
from bitwright.formats.served import ServingFormat, as_one
from bitwright.formats.servers import SGLANG, TRANSFORMERS, VLLM
from bitwright.model.graph import Graph
from bitwright.model.roles import TOWERS, Role
from bitwright.model.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.layout import CONFIG
from bitwright.textfiles import write_json

_IN_FLOAT = {"bits": 16, "data_type": "float"}
_AS_AWQ = "SGLang would decode it as AWQ; --set quantizes it"
_NEEDS_HARDWARE = "its experts are named for Transformers; quantize it with --hardware to serve it"


class AutoRound(ServingFormat):
    name = "autoround"
    fixed_scale_dtype = torch.float16

    @staticmethod
    def unpackable(graph: Graph, model: Any) -> dict[str, str]:
        if "mimo" in type(model).__name__.lower():
            return dict.fromkeys(graph.shapes, "its loader breaks the attention of any model named MiMo")
        # The loader never initializes the parent of a packed linear, so that one must have no buffers to compute.
        parents = (module for module in model.modules() if not module._non_persistent_buffers_set)
        plain = {child for parent in parents for child in parent.children() if type(child) is torch.nn.Linear}
        others = (f"{name}.weight" for name, module in model.named_modules() if module not in plain)
        odd = (e.up for e in graph.experts.values() if e.interleaved or e.biased or e.normed or e.scales_input)
        reasons = dict.fromkeys(others, "its loader takes only plain linears, in modules without computed buffers")
        return reasons | dict.fromkeys(odd, "its loader runs every expert as a plain MLP, which these are not")

    def drops(self, rule: Any) -> bool:
        """Those of the model's own type, unless a model inside it has them too."""
        rules = get_checkpoint_conversion_mapping(self.graph.model_type) or (), self.graph.conversions
        return all([other.source_patterns for other in own].count(rule.source_patterns) == 1 for own in rules)

    @property
    def _numbered(self) -> bool:
        """Where a family's experts are w1, w2 and w3, servers need those names, and auto-round needs the others."""
        return self.inventory.numbered_experts and self.for_servers

    def spares(self, weight: Weight, asked: Scheme | None) -> str | None:
        return _AS_AWQ if weight.part == "kv_b_proj" else super().spares(weight, asked)

    def misread_by(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str | None]:
        found = super().misread_by(schemes)
        if any(weight.part == "kv_b_proj" and scheme != FLOAT for weight, scheme in schemes.items()):
            found[SGLANG] = "it decodes a packed kv_b_proj as AWQ, which gives nonsense"
        if self._numbered:
            return found | {TRANSFORMERS: "it does not find experts named w1, w2 and w3, and gives NaN"}
        return found | dict.fromkeys(self._lose_experts, _NEEDS_HARDWARE)

    @property
    def _lose_experts(self) -> list[str]:
        """The servers that would silently skip them. vLLM renames Mixtral's."""
        renamed = self.inventory.numbered_experts and self.inventory.experts and not self._numbered
        return [SGLANG, *[VLLM] * (self.graph.model_type != "mixtral")] if renamed else []

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        return weight.parameters // scheme.group * scheme.bits // 8

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        module, scales = self.module(weight, expert, numbered=self._numbered), parts["scales"].T
        zeros = torch.full(scales.shape, (1 << (scheme.bits - 1)) - 1, dtype=torch.uint8)  # stored less one
        return {
            f"{module}.qweight": parts["codes"].view(torch.int32).T,
            f"{module}.qzeros": pack_bits(zeros, scheme.bits).view(torch.int32),
            f"{module}.scales": scales,
        }

    def describe(self, contents: Contents) -> None:
        config, default = self.base_config(), self.commonest(contents)
        if default:
            first = next(weight for weight in self.inventory.weights.values() if weight.layer is not None)
            stored = self.stored(first).removesuffix(first.name.removeprefix(self.graph.blocks))
            config["quantization_config"] = block = {
                "quant_method": "auto-round",
                "packing_format": "auto_round:auto_gptq",
                **_entry(default),
                "block_name_to_quantize": ",".join(dict.fromkeys((self.graph.blocks, stored))),
                "extra_config": self._exceptions(contents, default),
                **self._backends(contents),
            }
            write_json(contents.folder / "quantization_config.json", block)
        write_json(contents.folder / CONFIG, config)

    def _backends(self, contents: Contents) -> dict[str, str]:
        """Keys that only servers read. They stop at a backend that they do not know, and quote it."""
        if self._lose_experts:
            return {"vllm_backend" if VLLM in self._lose_experts else "sglang_backend": f"none, as {_NEEDS_HARDWARE}"}
        packed = (weight for weight, _, scheme in self.linears(contents) if scheme != FLOAT and not weight.stacked)
        tiled = all(self.shards.columns(w) % 128 == 0 == self.shards.fused_rows(w) % 64 for w in packed)
        return {} if tiled else {"sglang_backend": "gptq"}  # its Marlin would refuse them

    def _exceptions(self, contents: Contents, default: Scheme) -> dict[str, Any]:
        """Any key that is not a linear's name is searched for as a regex, so `mlp.gate` would catch `gate_proj`."""
        extra: dict[str, Any] = dict.fromkeys(self.mtp_patterns(), _IN_FLOAT)
        for weight, names, scheme in self.linears(contents):
            pattern = as_one(names) if scheme == FLOAT else None
            if weight.role is Role.ROUTER:
                keys = [pattern] if pattern else [f"^{re.escape(name)}$" for name in names]
                if self.graph.sees and weight.layer is not None:  # vLLM gives the language model another prefix
                    keys += [rf"^.*\.{re.escape(name[name.index(f'.{weight.layer}.') + 1 :])}$" for name in names]
                extra |= {key.replace(rf"\.{weight.layer}\.", r"\.\d+\."): _IN_FLOAT for key in keys}
            elif scheme != (FLOAT if weight.role in (*TOWERS, Role.HEAD) else default):
                keys = [*([pattern, names[-1]] if pattern else names), *self.served_names(weight, names)]
                extra |= dict.fromkeys(keys, _IN_FLOAT if scheme == FLOAT else _entry(scheme))
        return extra


def _entry(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group, "sym": True, "data_type": "int"}
