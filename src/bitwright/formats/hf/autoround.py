"""AutoRound's `auto_round:auto_gptq` packing."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from bitwright.codecs.codec import Tensors
from bitwright.codecs.packing import pack_bits
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Contents, Description
from bitwright.formats.hf.base import NOT_FOR_TRANSFORMERS, ServingFormat, float_pattern
from bitwright.formats.hf.vllm import MARLIN_BITS, marlin_has_tile
from bitwright.formats.targets import SGLANG, TRANSFORMERS, VLLM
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
    """GPTQ's layout of symmetric integers, which Transformers loads through the auto-round package."""

    name = "autoround"
    package = "auto-round 0.16.1"
    fixed_scale_dtype = torch.float16
    #: Whether the model's activations have been measured, and float16 holds them with room to spare.
    fits_float16 = False

    def with_float16(self, *, fits: bool) -> Self:
        """Return the format for a model whose measured activations do or do not fit float16."""
        return self._replace(fits_float16=fits)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The declared dtype. auto-round narrows float32 to float16, so a model that may overflow gets bfloat16."""
        stored = super().compute_dtype
        return torch.bfloat16 if stored == torch.float32 and not self.fits_float16 else stored

    def base_config(self) -> dict[str, Any]:
        config = super().base_config()
        for section in (config, *(value for value in config.values() if isinstance(value, dict))):
            for key in ("dtype", "torch_dtype"):
                if section.get(key) == "float32":
                    section[key] = str(self.compute_dtype).removeprefix("torch.")
        return config

    def schemes(self, weight: Weight) -> list[Scheme]:
        legal = super().schemes(weight)
        if weight.role is Role.HEAD and self.for_servers:
            # vLLM gives the widths that Marlin lacks to Humming, whose packing its loader of heads cannot follow.
            return [scheme for scheme in legal if scheme.bits in MARLIN_BITS]
        return legal

    @staticmethod
    def unpackable(graph: Graph, model: Any) -> dict[str, str]:
        if "mimo" in type(model).__name__.lower():
            return dict.fromkeys(graph.shapes, "its loader breaks the attention of any model named MiMo")
        # The loader never initializes the parent of a packed linear, so that one must have no buffers to compute.
        parents = (module for module in model.modules() if not module._non_persistent_buffers_set)
        plain = {child for parent in parents for child in parent.children() if type(child) is torch.nn.Linear}
        reasons = {
            f"{name}.weight": "its loader takes only plain linears, in modules without computed buffers"
            for name, module in model.named_modules()
            if module not in plain
        }
        for experts in graph.experts.values():
            if experts.interleaved or experts.biased or experts.normed or experts.scales_input:
                reasons[experts.up] = "its loader runs every expert as a plain MLP, which these are not"
        return reasons

    def drops(self, rule: Any) -> bool:
        """Say whether a rule is one of the model's own type, which no model inside it has too."""

        def occurs_once(rules: Iterable[Any]) -> bool:
            return sum(other.source_patterns == rule.source_patterns for other in rules) == 1

        rules_of_type = get_checkpoint_conversion_mapping(self.graph.model_type) or ()
        return occurs_once(rules_of_type) and occurs_once(self.graph.conversions)

    @property
    def _numbered(self) -> bool:
        """Whether experts keep a family's names w1, w2 and w3. Servers need those, and auto-round the usual ones."""
        return self.inventory.numbered_experts and self.for_servers

    def kept_by_default(self, weight: Weight, asked: Scheme | None) -> str | None:
        return _AS_AWQ if weight.part == "kv_b_proj" else super().kept_by_default(weight, asked)

    def misread_by(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str | None]:
        reasons = super().misread_by(schemes)
        packed = {weight: scheme for weight, scheme in schemes.items() if scheme != FLOAT and not weight.stacked}
        for weight, scheme in packed.items():
            if weight.role is Role.HEAD and scheme.bits not in MARLIN_BITS:
                reasons[VLLM] = f"it loads a head only of 4 or 8 bits, and this one has {scheme.bits}"
            if not reasons[SGLANG] and not marlin_has_tile(self.shards.fused_rows(weight), self.shards.columns(weight)):
                reasons[SGLANG] = f"its Marlin kernel has no tile for {weight.module}"
        if any(weight.part == "kv_b_proj" and scheme != FLOAT for weight, scheme in schemes.items()):
            reasons[SGLANG] = "it decodes a packed kv_b_proj as AWQ, which gives nonsense"
        if self._numbered:
            return reasons | {TRANSFORMERS: "it does not find experts named w1, w2 and w3, and gives NaN"}
        return reasons | dict.fromkeys(self._servers_losing_experts, _NEEDS_HARDWARE)

    @property
    def _servers_losing_experts(self) -> list[str]:
        """The servers that would silently skip experts which were renamed for auto-round."""
        is_renamed = self.inventory.numbered_experts and self.inventory.experts and not self._numbered
        if not is_renamed:
            return []
        return [SGLANG] if self.graph.model_type == "mixtral" else [SGLANG, VLLM]  # vLLM renames Mixtral's itself.

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        """Return the bytes of `qzeros`, which has one code for each group."""
        return weight.parameters // scheme.group * scheme.bits // 8

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        """Return GPTQ's three tensors, which are transposed: inputs or groups run along their first axis."""
        module = self.module(weight, expert, numbered=self._numbered)
        scales = parts["scales"].T
        stored_zero_point = (1 << (scheme.bits - 1)) - 1  # Loaders add 1 to it.
        zeros = torch.full(scales.shape, stored_zero_point, dtype=torch.uint8)
        return {
            f"{module}.qweight": parts["codes"].view(torch.int32).T,
            f"{module}.qzeros": pack_bits(zeros, scheme.bits).view(torch.int32),
            f"{module}.scales": scales,
        }

    def describe(self, contents: Contents) -> Description:
        config = self.base_config()
        default = self.commonest(contents)
        if default:
            config["quantization_config"] = self._quantization_config(contents, default)
            write_json(contents.folder / "quantization_config.json", config["quantization_config"])
        write_json(contents.folder / CONFIG, config)
        return Description()

    def _quantization_config(self, contents: Contents, default: Scheme) -> dict[str, Any]:
        first = next(weight for weight in self.inventory.weights.values() if weight.layer is not None)
        stored_blocks = self.stored(first).removesuffix(first.name.removeprefix(self.graph.blocks))
        quantization = {
            "quant_method": "auto-round",
            "packing_format": "auto_round:auto_gptq",
            **_entry(default),
            "block_name_to_quantize": ",".join(dict.fromkeys((self.graph.blocks, stored_blocks))),
            "extra_config": self._exceptions(contents, default),
        }
        if self._servers_losing_experts:
            # Only servers read these keys. They stop at a backend that they do not know, and quote it.
            key = "vllm_backend" if VLLM in self._servers_losing_experts else "sglang_backend"
            quantization[key] = f"none, as {_NEEDS_HARDWARE}"
        if self.must_stop_transformers(contents):
            # auto-round knows no such rotation, and servers never look at it.
            quantization["rotation_config"] = {"block_size": 32, "hadamard_type": NOT_FOR_TRANSFORMERS}
        return quantization

    def _exceptions(self, contents: Contents, default: Scheme) -> dict[str, Any]:
        """Return `extra_config`, which lists the modules whose scheme is not the one that loaders would assume."""
        extra: dict[str, Any] = dict.fromkeys(self.mtp_patterns(), _IN_FLOAT)
        for weight, names, scheme in self.linears(contents):
            pattern = float_pattern(names) if scheme == FLOAT else None
            assumed = FLOAT if weight.role in (*TOWERS, Role.HEAD) else default
            if weight.role is Role.ROUTER:
                extra |= dict.fromkeys(self._router_keys(weight, names, pattern), _IN_FLOAT)
            elif scheme != assumed:
                keys = [pattern, names[-1]] if pattern else names
                entry = _IN_FLOAT if scheme == FLOAT else _entry(scheme)
                extra |= dict.fromkeys([*keys, *self.served_names(weight, names)], entry)
        return extra

    def _router_keys(self, weight: Weight, names: list[str], pattern: str | None) -> list[str]:
        """List anchored regexes that match a router in any layer.

        Any key that is not a linear's name is searched for as a regex, so a bare `mlp.gate` would catch `gate_proj`.
        """
        keys = [pattern] if pattern else [f"^{re.escape(name)}$" for name in names]
        if self.graph.is_multimodal and weight.layer is not None:  # vLLM gives the language model another prefix.
            for name in names:
                from_layer = name[name.index(f".{weight.layer}.") + 1 :]
                keys.append(rf"^.*\.{re.escape(from_layer)}$")
        return [key.replace(rf"\.{weight.layer}\.", r"\.\d+\.") for key in keys]


def _entry(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group, "sym": True, "data_type": "int"}
