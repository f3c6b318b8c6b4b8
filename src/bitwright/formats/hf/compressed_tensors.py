"""compressed-tensors: packed integers, and the FP8, INT8 and FP4 that GPUs multiply as they are."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from bitwright.codecs.activations import INPUTS, Activations
from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.named import named_codec
from bitwright.codecs.scheme import FLOAT, FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NATIVE, NVFP4, Scheme
from bitwright.formats.base import Contents
from bitwright.formats.hf.base import NOT_FOR_TRANSFORMERS, ServingFormat, as_one
from bitwright.formats.hf.native import FP8_CACHE, PACKED, config_group
from bitwright.formats.hf.vllm import (
    MARLIN_BITS,
    MULTIPLIES,
    SGLANG,
    TRANSFORMERS,
    VLLM_ON_BLACKWELL,
    humming_widths,
    marlin_has_tile,
)
from bitwright.formats.options import Options
from bitwright.formats.read.layout import KEY_PARTS
from bitwright.model.graph.cache import cache_layers
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.trace import Graph
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.layout import CONFIG
from bitwright.textfiles import write_json

_SHAPE_BYTES, _SCALE_BYTES = 16, 4
_ROW_MULTIPLE = 16  # of a row that has one scale, for CUTLASS
_MX_ROUNDED = "On Blackwell, vLLM rounds the activations of MXFP4 and MXFP8 even so, which the figures leave out."
_NO_INT8 = (
    "Do not serve it on Blackwell, where vLLM has no kernel for INT8 activations. --hardware blackwell avoids them."
)
_FP8_EXPERTS = "With 16-bit activations, servers take 8-bit experts only as integers in groups, so they get those."
_MX_EXPERTS = "On Blackwell, vLLM always rounds the activations of MX experts, so the experts get integers in groups."
_ONLY_BFLOAT16 = "Transformers needs dtype=torch.bfloat16, since it decodes FP4 and MX weights to that."
_FP8 = (FP8, FP8_BLOCK)
_MX = {MXFP4, MXFP8}
_LEAVES = {"scales": "weight_scale", "global_scale": "weight_global_scale", "input_scale": "input_global_scale"}


class CompressedTensors(ServingFormat):
    name = "compressed-tensors"
    takes_options = ServingFormat.takes_options | {"kv_cache"}
    package = "compressed-tensors 0.21.0"
    other_scale_dtypes = (torch.float16, torch.float32)

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        self._by_layer = self.for_servers
        self._cached = self._attention_writers() if options.kv_cache else set()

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

    def validate_request(self, schemes: Collection[Scheme]) -> None:
        super().validate_request(schemes)
        self._by_layer = self.for_servers or bool(set(schemes) & set(NATIVE))
        hardware, alone = self.options.hardware, self.options.weights_only
        notices = {
            f"On {hardware}, servers run {scheme} with 16-bit activations, so they are left alone.": not alone
            and scheme not in MULTIPLIES.get(hardware or "", NATIVE)
            for scheme in NATIVE
            if scheme in schemes
        }
        notices[_FP8_EXPERTS] = alone and bool(self._stacks) and bool({*_FP8, INT8} & set(schemes))
        notices[_MX_EXPERTS] = alone and bool(self._stacks) and hardware == "blackwell" and bool(_MX & set(schemes))
        self.notices += [notice for notice, holds in notices.items() if holds and notice not in self.notices]

    def run_flags(self) -> tuple[str, ...]:
        """On Blackwell, vLLM's usual kernels round the activations of MX weights, whatever the config declares."""
        unrounded = self.options.weights_only and self.options.hardware == "blackwell" and self.expected & _MX
        return ("--linear-backend", "marlin") if unrounded and not humming_widths(self.expected) else ()

    def unit(self, weight: Weight) -> str:
        """Transformers decodes all of a model's experts with one scheme."""
        return "experts" if weight.stacked and not self._by_layer else super().unit(weight)

    @property
    def packs_embedding(self) -> bool:
        """Its target is a class, so it must be the only table."""
        return len(self.graph.tables) == 1

    def schemes(self, weight: Weight) -> list[Scheme]:
        named = () if self.kept_by_loaders(weight) or weight.is_table else NATIVE
        return [*super().schemes(weight), *(scheme for scheme in named if self._fits(weight, scheme))]

    def _fits(self, weight: Weight, scheme: Scheme) -> bool:
        if scheme in (*_FP8, INT8) and weight.stacked and self.options.weights_only:
            return False
        # Servers take INT8 experts only with rounded activations. On Blackwell, vLLM always rounds those of MX experts.
        unrounded = scheme == INT8 or (scheme in _MX and self.options.weights_only)
        if unrounded and weight.stacked and self.options.hardware == "blackwell":
            return False
        if scheme == FP8_BLOCK:
            return weight.role is not Role.HEAD and self.shards.hold_blocks(weight, scheme.group)
        return self.shards.columns(weight) % (scheme.group or _ROW_MULTIPLE) == 0

    def candidates(self, weight: Weight) -> list[Scheme]:
        """Integers lose less for their size than floats, but only Blackwell's floats make it faster."""
        integers, legal, hardware = super().candidates(weight), self.schemes(weight), self.options.hardware
        if hardware not in ("hopper", "blackwell"):
            return integers
        widest = [FP8] if FP8 in legal else [scheme for scheme in integers if scheme.bits == FP8.bits]
        below = FP8.bits if hardware == "hopper" else NVFP4.bits * self.options.low_bits
        floats = [NVFP4] if hardware == "blackwell" and NVFP4 in legal else []
        return [*(scheme for scheme in integers if scheme.bits < below), *floats, *widest]

    def substitutes(self, legal: list[Scheme], asked: Scheme | None) -> list[Scheme]:
        if asked in NATIVE:
            return [s for s in (asked, FP8) if s in legal][:1] or [
                s for s in legal if not s.name and s.bits == asked.bits
            ]
        return legal if asked == FLOAT or (self.options.hardware and not asked) else [s for s in legal if not s.name]

    def why_not(self, scheme: Scheme) -> str | None:
        return "its groups or blocks fit no matrix of this model" if scheme in NATIVE else None

    def kept_by_default(self, weight: Weight, asked: Scheme | None) -> str | None:
        if asked in (NVFP4, MXFP4) and weight.part == "kv_b_proj":
            return "SGLang cannot decode it from FP4; --set quantizes it"
        if asked and not asked.name and self.options.hardware and self._marlin_refuses(weight, asked):
            return "SGLang's Marlin kernel has no tile for its shape; --set quantizes it"
        return super().kept_by_default(weight, asked)

    def _marlin_refuses(self, weight: Weight, scheme: Scheme) -> bool:
        """It pads the rows to a multiple of 64."""
        if not self._in_words(weight, scheme) or scheme.bits not in MARLIN_BITS or weight.stacked or weight.is_table:
            return False
        rows = -(-self.shards.fused_rows(weight) // 64) * 64
        return not marlin_has_tile(rows, self.shards.columns(weight))

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        """A quantized source's scales may be in float32, and then stay exact."""
        dtype = torch.float32 if self.inventory.config.get("quantization_config") else self.scale_dtype
        return named_codec(scheme, dtype) if scheme.name else super().codec(weight, scheme)

    def inputs(self, weight: Weight, scheme: Scheme) -> Activations | None:
        """FP8 experts must declare theirs, even for a GPU that will not round them."""
        hardware, outside = self.options.hardware, weight.role in (Role.HEAD, *TOWERS)
        multiplied = not hardware or scheme in MULTIPLIES[hardware] or (weight.stacked and scheme in _FP8)
        return INPUTS.get(scheme) if multiplied and not (outside or self.options.weights_only) else None

    def _in_words(self, weight: Weight, scheme: Scheme) -> bool:
        return not scheme.name or (scheme == INT8 and not self.inputs(weight, scheme))

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        calibrated = (inputs := self.inputs(weight, scheme)) is not None and inputs.is_calibrated
        return weight.matrices * (_SHAPE_BYTES * self._in_words(weight, scheme) + _SCALE_BYTES * calibrated)

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        module, codes = self.module(weight, expert, numbered=self.inventory.numbered_experts), parts.pop("codes")
        leaves = {"weight_packed" if scheme.bits < 8 else "weight": codes}
        if self._in_words(weight, scheme):
            words = (codes.view(torch.uint8) ^ 128 if scheme == INT8 else codes).view(torch.int32)
            leaves = {"weight_packed": words, "weight_shape": torch.tensor(weight.shape[-2:])}
        leaves |= {_LEAVES[part]: tensor for part, tensor in parts.items()}
        return {f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()}

    def _attention_writers(self) -> set[str]:
        """The last linear of each attention that keeps keys and values."""
        layers, weights = cache_layers(self.inventory), self.inventory.weights.values()
        if any(layer.kind == "latent" or layer.compressed for layer in layers):
            raise self.refuse("servers read no scales for its kind of cache", "Drop --kv-cache")
        input_groups = {
            w.writer for w in weights if w.part in KEY_PARTS and w.layer is not None and layers[w.layer].per_token
        }
        if not (
            writers := {
                weight.name for weight in weights if weight.writes_residual and weight.input_group in input_groups
            }
        ):
            raise self.refuse("it keeps no keys and values", "Drop --kv-cache")
        return writers

    def pack_cache(self, weight: Weight, scales: Tensor) -> Tensors:
        if weight.name not in self._cached:
            return {}
        attention, (keys, values) = self.module(weight, None).rpartition(".")[0], scales.to(self.scale_dtype).split(1)
        return {f"{attention}.k_scale": keys.clone(), f"{attention}.v_scale": values.clone()}

    def cautions(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        cautions = super().cautions(schemes)
        if self.inventory.dtype != "BF16" and {NVFP4, *_MX} & set(schemes.values()):
            cautions.setdefault(TRANSFORMERS, _ONLY_BFLOAT16)
        if self.options.hardware in (None, "blackwell"):
            if any(scheme == INT8 and self.inputs(weight, scheme) for weight, scheme in schemes.items()):
                cautions[VLLM_ON_BLACKWELL] = _NO_INT8
            elif self.options.weights_only and _MX & set(schemes.values()) and not self.run_flags():
                cautions[VLLM_ON_BLACKWELL] = _MX_ROUNDED
        return cautions

    def misread_by(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str | None]:
        found, experts = super().misread_by(schemes), {scheme for w, scheme in schemes.items() if w.stacked}
        if refused := next((w for w, scheme in schemes.items() if self._marlin_refuses(w, scheme)), None):
            found[SGLANG] = found[SGLANG] or (
                f"its Marlin kernel has no tile for {refused.module}, which a width with --hardware keeps in float"
            )
        reasons = {
            "it silently drops the global scales of NVFP4 experts, and gives nonsense": NVFP4 in experts,
            "it decodes all experts with one scheme, and these have several": len(experts) > 1,
            "it cannot decode these experts": bool(experts & {FP8_BLOCK, INT8, MXFP8}),
            "it cannot load a quantized embedding": any(w.is_table and s != FLOAT for w, s in schemes.items()),
        }
        return found | {TRANSFORMERS: found[TRANSFORMERS] or next((r for r, holds in reasons.items() if holds), None)}

    def describe(self, contents: Contents) -> None:
        targets, config, head = self._targets(contents), self.base_config(), self.graph.head.removesuffix(".weight")
        ignored = targets.pop((FLOAT, False), []) + [head] * self.inventory.tied
        groups = [
            {"targets": list(dict.fromkeys(names)), **config_group(scheme, rounds_inputs=rounds)}
            for (scheme, rounds), names in sorted(targets.items())
        ]
        if groups or self._cached:
            config["quantization_config"] = {
                "quant_method": "compressed-tensors",
                "format": self._overall_format(contents, {group["format"] for group in groups}),
                "quantization_status": "compressed",
                "ignore": [*dict.fromkeys(ignored), *(f"re:{pattern}" for pattern in self.mtp_patterns())],
                "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
                **({"kv_cache_scheme": FP8_CACHE} if self._cached else {}),
            }
            if self.must_stop_transformers(contents):  # it wants a number here, and servers never look
                config["quantization_config"]["global_compression_ratio"] = NOT_FOR_TRANSFORMERS
        write_json(contents.folder / CONFIG, config)

    def _overall_format(self, contents: Contents, formats: set[str]) -> str:
        """Each group states its format, and loaders go by that. Only SGLang's integer experts go by this one."""
        if any(weight.stacked and not scheme.name for weight, _, scheme in self.linears(contents)):
            return PACKED
        return "mixed-precision" if len(formats) > 1 else next(iter(formats), "dense")

    def _targets(self, contents: Contents) -> dict[tuple[Scheme, bool], list[str]]:
        """Per scheme, with or without rounded inputs. The class `Linear` covers only what no other group names."""
        targets: dict[tuple[Scheme, bool], list[str]] = defaultdict(list)
        linears, commonest = list(self.linears(contents)), self.commonest(contents)
        kinds = {weight: (scheme, bool(self.inputs(weight, scheme))) for weight, _, scheme in linears}
        default = max((kind for kind in kinds.values() if kind[0] == commonest), default=None)
        alike = len({kind for weight, kind in kinds.items() if weight.stacked}) == 1
        for weight, names, scheme in linears:
            if weight.stacked:
                names = [
                    r"re:.*\.experts\.\d+\.\w+$" if alike else rf"re:.*\.{weight.layer}\.(\w+\.)?experts\.\d+\.\w+$"
                ]
            elif weight.role is Role.HEAD and scheme != FLOAT:
                names = [rf"re:(.*\.)?({'|'.join(dict.fromkeys((weight.part, 'lm_head')))})$"]
            elif kinds[weight] == default:
                names = []
            else:
                one = as_one(names) if scheme == FLOAT else None
                names = [*([f"re:{one}", names[-1]] if one else names), *self.served_names(weight, names)]
            targets[kinds[weight]] += names
        if default:
            targets[default].append("Linear")
        for name, (scheme,) in contents.schemes.items():
            if scheme != FLOAT and (weight := self.inventory.weights[name]).is_table:
                targets[scheme, False] += [self.module(weight, None), "Embedding"]  # vLLM may leave it nameless
        return targets
