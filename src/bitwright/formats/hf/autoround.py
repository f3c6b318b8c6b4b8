"""AutoRound's `auto_round:auto_gptq` packing."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from bitwright.codecs.codec import Tensors
from bitwright.codecs.packing import pack_bits
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Contents
from bitwright.formats.hf.base import NOT_FOR_TRANSFORMERS, ServingFormat, as_one
from bitwright.formats.hf.vllm import MARLIN_BITS, SGLANG, TRANSFORMERS, VLLM, marlin_has_tile
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.trace import Graph
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.layout import CONFIG
from bitwright.textfiles import write_json

_IN_FLOAT = {"bits": 16, "data_type": "float"}
_AS_AWQ = "SGLang would decode it as AWQ; --set quantizes it"
_NEEDS_HARDWARE = "its experts are named for Transformers; quantize it with --hardware to serve it"


class AutoRound(ServingFormat):
    name = "autoround"
    package = "auto-round 0.16.1"
    fixed_scale_dtype = torch.float16
    #: Whether the model's activations have been measured, and float16 holds them with room to spare.
    fits_float16 = False

    @property
    def compute_dtype(self) -> torch.dtype:
        """auto-round narrows a float32 model to float16, so one that may overflow that is declared bfloat16."""
        stored = super().compute_dtype
        return torch.bfloat16 if stored == torch.float32 and not self.fits_float16 else stored

    def base_config(self) -> dict[str, Any]:
        config = super().base_config()
        for place in (config, *(value for value in config.values() if isinstance(value, dict))):
            for key in ("dtype", "torch_dtype"):
                if place.get(key) == "float32":
                    place[key] = str(self.compute_dtype).removeprefix("torch.")
        return config

    def schemes(self, weight: Weight) -> list[Scheme]:
        """vLLM gives the widths that Marlin lacks to Humming, whose packing its loader of heads cannot follow."""
        legal = super().schemes(weight)
        if weight.role is Role.HEAD and self.for_servers:
            return [scheme for scheme in legal if scheme.bits in MARLIN_BITS]
        return legal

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

    def kept_by_default(self, weight: Weight, asked: Scheme | None) -> str | None:
        return _AS_AWQ if weight.part == "kv_b_proj" else super().kept_by_default(weight, asked)

    def misread_by(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str | None]:
        found = super().misread_by(schemes)
        packed = {weight: scheme for weight, scheme in schemes.items() if scheme != FLOAT and not weight.stacked}
        for weight, scheme in packed.items():
            if weight.role is Role.HEAD and scheme.bits not in MARLIN_BITS:
                found[VLLM] = f"it loads a head only of 4 or 8 bits, and this one has {scheme.bits}"
            if not found[SGLANG] and not marlin_has_tile(self.shards.fused_rows(weight), self.shards.columns(weight)):
                found[SGLANG] = f"its Marlin kernel has no tile for {weight.module}"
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
                **self._backends(),
            }
            if self.must_stop_transformers(contents):  # auto-round knows no such rotation, and servers never look
                block["rotation_config"] = {"block_size": 32, "hadamard_type": NOT_FOR_TRANSFORMERS}
            write_json(contents.folder / "quantization_config.json", block)
        write_json(contents.folder / CONFIG, config)

    def _backends(self) -> dict[str, str]:
        """Keys that only servers read. They stop at a backend that they do not know, and quote it."""
        if self._lose_experts:
            return {"vllm_backend" if VLLM in self._lose_experts else "sglang_backend": f"none, as {_NEEDS_HARDWARE}"}
        return {}

    def _exceptions(self, contents: Contents, default: Scheme) -> dict[str, Any]:
        """Any key that is not a linear's name is searched for as a regex, so `mlp.gate` would catch `gate_proj`."""
        extra: dict[str, Any] = dict.fromkeys(self.mtp_patterns(), _IN_FLOAT)
        for weight, names, scheme in self.linears(contents):
            pattern = as_one(names) if scheme == FLOAT else None
            if weight.role is Role.ROUTER:
                keys = [pattern] if pattern else [f"^{re.escape(name)}$" for name in names]
                if (
                    self.graph.is_multimodal and weight.layer is not None
                ):  # vLLM gives the language model another prefix
                    keys += [rf"^.*\.{re.escape(name[name.index(f'.{weight.layer}.') + 1 :])}$" for name in names]
                extra |= {key.replace(rf"\.{weight.layer}\.", r"\.\d+\."): _IN_FLOAT for key in keys}
            elif scheme != (FLOAT if weight.role in (*TOWERS, Role.HEAD) else default):
                keys = [*([pattern, names[-1]] if pattern else names), *self.served_names(weight, names)]
                extra |= dict.fromkeys(keys, _IN_FLOAT if scheme == FLOAT else _entry(scheme))
        return extra


def _entry(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group, "sym": True, "data_type": "int"}
