"""compressed-tensors: packed integers, and the FP8, INT8 and FP4 that GPUs multiply as they are."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitwright.codecs.activations import INPUTS, Activations
from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.named import named_codec
from bitwright.codecs.scheme import FLOAT, FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NATIVE, NVFP4, Scheme
from bitwright.formats.base import Contents, Description
from bitwright.formats.hf.base import NOT_FOR_TRANSFORMERS, ServingFormat, float_pattern
from bitwright.formats.hf.native import FP8_CACHE, PACKED, config_group
from bitwright.formats.hf.vllm import (
    MARLIN_BITS,
    MULTIPLIES,
    VLLM_ON_BLACKWELL,
    humming_widths,
    marlin_has_tile,
    pooling_flags,
    why_not_pooled,
)
from bitwright.formats.options import Options
from bitwright.formats.read.layout import KEY_PARTS
from bitwright.formats.targets import SGLANG, TRANSFORMERS
from bitwright.model.graph.cache import cache_layers
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.trace import Graph
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.layout import CONFIG
from bitwright.textfiles import write_json

#: The bytes of `weight_shape` and of `input_global_scale`.
_SHAPE_BYTES = 16
_SCALE_BYTES = 4
#: CUTLASS needs the length of a row that has one scale to be a multiple of this.
_ROW_MULTIPLE = 16
_MX_ROUNDED = "On Blackwell, vLLM rounds the activations of MXFP4 and MXFP8 even so, which the figures leave out."
_NO_INT8 = (
    "Do not serve it on Blackwell, where vLLM has no kernel for INT8 activations. --hardware blackwell avoids them."
)
_FP8_EXPERTS = "With 16-bit activations, servers take 8-bit experts only as integers in groups, so they get those."
_MX_EXPERTS = "On Blackwell, vLLM always rounds the activations of MX experts, so the experts get integers in groups."
_ONLY_BFLOAT16 = "Transformers needs dtype=torch.bfloat16, since it decodes FP4 and MX weights to that."
_MARLIN = ("--linear-backend", "marlin")
_FP8 = (FP8, FP8_BLOCK)
_MX = {MXFP4, MXFP8}
#: The format's names for a codec's parts.
_LEAVES = {"scales": "weight_scale", "global_scale": "weight_global_scale", "input_scale": "input_global_scale"}


class CompressedTensors(ServingFormat):
    """The compressed-tensors format, whose config lists one group of target modules for each scheme."""

    name = "compressed-tensors"
    package = "compressed-tensors 0.21.0"
    other_scale_dtypes = (torch.float16, torch.float32)

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        #: The weights beside which the scales of their block's KV cache are stored.
        self._with_cache_scales = self._attention_outputs() if options.kv_cache else set()

    takes_readouts = True

    @staticmethod
    def unpackable(graph: Graph, model: Any) -> dict[str, str]:
        if any(len(rule.target_patterns) > 1 and CompressedTensors.drops(rule) for rule in graph.conversions):
            return dict.fromkeys(graph.shapes, "Transformers fails in this format if it has a rule to split a weight")
        # A model with a readout is dequantized as it loads.
        read = _read_on_loading(model) if graph.head else []
        reasons = dict.fromkeys(read, "Transformers reads its weight on loading, and a packed linear has none")
        merges_experts = any(".experts.*." in f".{key}" for rule in graph.conversions for key in rule.source_patterns)
        for experts in graph.experts.values():
            # Llama 4's, the only ones that scale their input, are rebuilt as linears for this format.
            if not (merges_experts or experts.scales_input):
                reasons[experts.up] = "Transformers silently drops this family's packed experts"
        return reasons

    @staticmethod
    def drops(rule: Any) -> bool:
        """Say whether a rule is only for weights. Transformers takes it to be for packed experts, and loses floats."""
        return all(pattern.endswith(".weight") for pattern in rule._original_source_patterns)

    def request_notices(self) -> list[str]:
        hardware = self.options.hardware
        notices = []
        if hardware and not self.options.weights_only:
            for scheme in NATIVE:
                if scheme in self.expected and scheme not in MULTIPLIES[hardware]:
                    notices.append(
                        f"On {hardware}, servers run {scheme} with 16-bit activations, so they are left alone."
                    )
        if self.graph.answer_head and self.for_servers:
            notices.append("A server must be given this reranker's prompt, with its --chat-template.")
        if self.options.weights_only and self._stacks:
            if self.expected & {*_FP8, INT8}:
                notices.append(_FP8_EXPERTS)
            if hardware == "blackwell" and self.expected & _MX:
                notices.append(_MX_EXPERTS)
        return notices

    def run_flags(self, *, has_fitted_context: bool = False) -> tuple[str, ...]:
        """Ask for Marlin on Blackwell, where vLLM's usual kernels round the activations of MX weights regardless."""
        pooling = pooling_flags(self.inventory)
        unrounded = self.options.weights_only and self.options.hardware == "blackwell" and self.expected & _MX
        return (*pooling, *_MARLIN) if unrounded and not humming_widths(self.expected) else pooling

    def unit(self, weight: Weight) -> str:
        if weight.stacked and not self._is_meant_for_servers:
            return "experts"  # Transformers decodes all of a model's experts with one scheme.
        if self.inventory.readout and not self._is_meant_for_servers and self.schemes(weight):
            return "matrices"  # It does so too for all the matrices of a model that it dequantizes on loading.
        return super().unit(weight)

    @property
    def packs_embedding(self) -> bool:
        """Whether the embedding is the only table. It must be, since the config targets it by its class."""
        return len(self._tables if self.inventory.readout else self.graph.tables) == 1

    def schemes(self, weight: Weight) -> list[Scheme]:
        named = () if self.kept_by_loaders(weight) or weight.is_table else NATIVE
        return [*super().schemes(weight), *(scheme for scheme in named if self._fits(weight, scheme))]

    def _fits(self, weight: Weight, scheme: Scheme) -> bool:
        """Say whether servers can run a weight in one of the `NATIVE` schemes."""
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
        """List integers, and with `--hardware` the floats that the GPU multiplies.

        Integers lose less for their size than floats, but only Blackwell's floats make it faster.
        """
        integers = super().candidates(weight)
        hardware = self.options.hardware
        if hardware not in ("hopper", "blackwell"):
            return integers
        legal = self.schemes(weight)
        widest = [FP8] if FP8 in legal else [scheme for scheme in integers if scheme.bits == FP8.bits]
        if hardware == "hopper":
            return [*(scheme for scheme in integers if scheme.bits < FP8.bits), *widest]
        narrower = [scheme for scheme in integers if scheme.bits < NVFP4.bits] if self.options.low_bits else []
        if NVFP4 in legal:
            narrower.append(NVFP4)
        return [*narrower, *widest]

    def substitutes(self, legal: list[Scheme], asked: Scheme | None) -> list[Scheme]:
        """Replace a native type that does not fit by FP8, or else by integers of its width."""
        integers = [scheme for scheme in legal if not scheme.name]
        if asked in NATIVE:
            for scheme in (asked, FP8):
                if scheme in legal:
                    return [scheme]
            return [scheme for scheme in integers if scheme.bits == asked.bits]
        is_budget_for_hardware = self.options.hardware and not asked
        return legal if asked == FLOAT or is_budget_for_hardware else integers

    def why_not(self, scheme: Scheme) -> str | None:
        return "its groups or blocks fit no matrix of this model" if scheme in NATIVE else None

    def kept_by_default(self, weight: Weight, asked: Scheme | None) -> str | None:
        if asked in (NVFP4, MXFP4) and weight.part == "kv_b_proj":
            return "SGLang cannot decode it from FP4; --set quantizes it"
        is_for_sglang = self.options.runtime == SGLANG
        width = asked or (Scheme(MARLIN_BITS[0], self.default_group) if is_for_sglang else None)
        if (
            width
            and not width.name
            and (self.options.hardware or is_for_sglang)
            and self._marlin_refuses(weight, width)
        ):
            return "SGLang's Marlin kernel has no tile for its shape; --set quantizes it"
        return super().kept_by_default(weight, asked)

    def _marlin_refuses(self, weight: Weight, scheme: Scheme) -> bool:
        """Say whether SGLang would give a linear to Marlin, which has no tile for its shape."""
        if not self._in_words(weight, scheme) or scheme.bits not in MARLIN_BITS or weight.stacked or weight.is_table:
            return False
        rows = -(-self.shards.fused_rows(weight) // 64) * 64  # It pads the rows to a multiple of 64.
        return not marlin_has_tile(rows, self.shards.columns(weight))

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        # A quantized source's scales may be in float32, and then stay exact.
        dtype = torch.float32 if self.inventory.config.get("quantization_config") else self.scale_dtype
        return named_codec(scheme, dtype) if scheme.name else super().codec(weight, scheme)

    def inputs(self, weight: Weight, scheme: Scheme) -> Activations | None:
        if self.options.weights_only or weight.role in (Role.HEAD, *TOWERS):
            return None
        hardware = self.options.hardware
        # FP8 experts must declare rounded inputs, even for a GPU that will not round them.
        if not hardware or scheme in MULTIPLIES[hardware] or (weight.stacked and scheme in _FP8):
            return INPUTS.get(scheme)
        return None

    def _in_words(self, weight: Weight, scheme: Scheme) -> bool:
        """Say whether the codes are integers packed in 32-bit words, as those with 16-bit activations are."""
        return not scheme.name or (scheme == INT8 and not self.inputs(weight, scheme))

    def extra_bytes(self, weight: Weight, scheme: Scheme) -> int:
        per_matrix = _SHAPE_BYTES if self._in_words(weight, scheme) else 0
        inputs = self.inputs(weight, scheme)
        if inputs is not None and inputs.is_calibrated:
            per_matrix += _SCALE_BYTES
        return weight.matrices * per_matrix

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        codes = parts.pop("codes")
        if self._in_words(weight, scheme):
            if scheme == INT8:
                codes = codes.view(torch.uint8) ^ 128  # Packed codes are unsigned, with a zero point of 128.
            leaves = {"weight_packed": codes.view(torch.int32), "weight_shape": torch.tensor(weight.shape[-2:])}
        else:
            leaves = {"weight_packed" if scheme.bits < 8 else "weight": codes}
        leaves |= {_LEAVES[part]: tensor for part, tensor in parts.items()}
        module = self.module(weight, expert, numbered=self.inventory.numbered_experts)
        return {f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()}

    def _attention_outputs(self) -> set[str]:
        """Name the output projection of each attention that caches keys and values, or refuse `--kv-cache`."""
        layers = cache_layers(self.inventory)
        if any(layer.kind == "latent" or layer.compressed for layer in layers):
            raise self.refuse("servers read no scales for its kind of cache", "Drop --kv-cache")
        weights = self.inventory.weights.values()
        input_groups = {
            weight.writer
            for weight in weights
            if weight.part in KEY_PARTS and weight.layer is not None and layers[weight.layer].per_token
        }
        outputs = {weight.name for weight in weights if weight.writes_residual and weight.input_group in input_groups}
        if not outputs:
            raise self.refuse("it keeps no keys and values", "Drop --kv-cache")
        return outputs

    def pack_cache(self, weight: Weight, scales: Tensor) -> Tensors:
        if weight.name not in self._with_cache_scales:
            return {}
        attention = self.module(weight, None).rpartition(".")[0]
        keys, values = scales.to(self.scale_dtype).split(1)
        return {f"{attention}.k_scale": keys.clone(), f"{attention}.v_scale": values.clone()}

    def cautions(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        cautions = super().cautions(schemes)
        if self.inventory.dtype != "BF16" and {NVFP4, *_MX} & set(schemes.values()):
            cautions.setdefault(TRANSFORMERS, _ONLY_BFLOAT16)
        if self.options.hardware in (None, "blackwell"):
            if any(scheme == INT8 and self.inputs(weight, scheme) for weight, scheme in schemes.items()):
                cautions[VLLM_ON_BLACKWELL] = _NO_INT8
            elif self.options.weights_only and _MX & set(schemes.values()) and _MARLIN[0] not in self.run_flags():
                cautions[VLLM_ON_BLACKWELL] = _MX_ROUNDED
        return cautions

    def misread_by(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str | None]:
        reasons = super().misread_by(schemes)
        reasons[TRANSFORMERS] = reasons[TRANSFORMERS] or _why_not_transformers(schemes)
        if self.inventory.readout and len(set(schemes.values()) - {FLOAT}) > 1:
            reasons[TRANSFORMERS] = "it decodes all of such a model's matrices with one scheme, and these have several"
        reasons |= {runtime: reasons[runtime] or reason for runtime, reason in why_not_pooled(self.inventory).items()}
        refused = next((weight for weight, scheme in schemes.items() if self._marlin_refuses(weight, scheme)), None)
        if refused and not reasons[SGLANG]:
            reasons[SGLANG] = (
                f"its Marlin kernel has no tile for {refused.module}, which a width with --hardware keeps in float"
            )
        return reasons

    def describe(self, contents: Contents) -> Description:
        config = self.base_config()
        targets = self._targets(contents)
        ignored = targets.pop((FLOAT, False), [])
        if self.inventory.tied:
            ignored.append(self.graph.head.removesuffix(".weight"))
        if self.graph.answer_head in self.inventory.ties:
            ignored.append(self.graph.answer_head.removesuffix(".weight"))
        groups = [
            {"targets": list(dict.fromkeys(names)), **config_group(scheme, rounds_inputs=rounds_inputs)}
            for (scheme, rounds_inputs), names in sorted(targets.items())
        ]
        if groups or self._with_cache_scales:
            quantization: dict[str, Any] = {
                "quant_method": "compressed-tensors",
                "format": self._overall_format(contents, {group["format"] for group in groups}),
                "quantization_status": "compressed",
                "ignore": [*dict.fromkeys(ignored), *(f"re:{pattern}" for pattern in self.mtp_patterns())],
                "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            }
            if self._with_cache_scales:
                quantization["kv_cache_scheme"] = FP8_CACHE
            if self.inventory.readout:
                # Transformers would unpack the weights in a hook, which Sentence Transformers never calls.
                quantization["dequantize"] = True
            if self.must_stop_transformers(contents):
                # Transformers wants a number here, and servers never look at it.
                quantization["global_compression_ratio"] = NOT_FOR_TRANSFORMERS
            config["quantization_config"] = quantization
        write_json(contents.folder / CONFIG, config)
        return Description()

    def _overall_format(self, contents: Contents, formats: set[str]) -> str:
        """Return the top-level `format`, which only SGLang's integer experts go by. All else goes by its group's."""
        if any(weight.stacked and not scheme.name for weight, _, scheme in self.linears(contents)):
            return PACKED
        return "mixed-precision" if len(formats) > 1 else next(iter(formats), "dense")

    def _targets(self, contents: Contents) -> dict[tuple[Scheme, bool], list[str]]:
        """Map each pair of a scheme and whether inputs are rounded to the names and patterns of its modules.

        The commonest pair targets the class `Linear`, which covers only what no other group names.
        """
        linears = list(self.linears(contents))
        group_of = {weight: (scheme, bool(self.inputs(weight, scheme))) for weight, _, scheme in linears}
        commonest = self.commonest(contents)
        default = max((group for group in group_of.values() if group[0] == commonest), default=None)
        experts_are_alike = len({group for weight, group in group_of.items() if weight.stacked}) == 1

        targets: dict[tuple[Scheme, bool], list[str]] = defaultdict(list)
        for weight, names, scheme in linears:
            group = group_of[weight]
            if weight.stacked and experts_are_alike:
                targets[group].append(r"re:.*\.experts\.\d+\.\w+$")
            elif weight.stacked:
                targets[group].append(rf"re:.*\.{weight.layer}\.(\w+\.)?experts\.\d+\.\w+$")
            elif weight.role is Role.HEAD and scheme != FLOAT:
                spellings = "|".join(dict.fromkeys((weight.part, "lm_head")))
                targets[group].append(rf"re:(.*\.)?({spellings})$")
            elif group != default and self.inventory.readout:
                targets[group] += map(self._under_any_prefix, (*names, *self.served_names(weight, names)))
            elif group != default:
                pattern = float_pattern(names) if scheme == FLOAT else None
                targets[group] += [f"re:{pattern}", names[-1]] if pattern else names
                targets[group] += self.served_names(weight, names)
        if default:
            targets[default].append("Linear")
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            if weight.is_table and scheme != FLOAT:
                targets[scheme, False] += [self.module(weight, None), "Embedding"]  # vLLM may leave it nameless.
        return targets

    def _under_any_prefix(self, module: str) -> str:
        """Return a pattern that matches a module under any prefix, since libraries name the backbone differently."""
        bare = module.removeprefix(f"{self.graph.base_prefix}.")
        return rf"re:(.*\.)?{re.escape(bare)}$"


def _read_on_loading(model: Any) -> list[str]:
    """Name the linears' weights that Transformers reads when it initializes a loaded model. This spoils `model`.

    The weights of all linears are removed, as in a packed model, and each one that is then missed is put back.
    """
    names = {module: f"{name}.weight" for name, module in model.to("meta").named_modules()}
    removed = {module: module._parameters.pop("weight") for module in names if isinstance(module, torch.nn.Linear)}
    for module in names:
        module._is_hf_initialized = False
    read = []
    while not model._is_hf_initialized:
        try:
            model.initialize_weights()  # It resumes where it failed.
        except AttributeError as error:
            linear: Any = error.obj
            linear.weight = removed.pop(linear)
            read.append(names[linear])
    return read


def _why_not_transformers(schemes: Mapping[Weight, Scheme]) -> str | None:
    """Return the reason why Transformers fails on these schemes or decodes them wrongly, if it does."""
    expert_schemes = {scheme for weight, scheme in schemes.items() if weight.stacked}
    if NVFP4 in expert_schemes:
        return "it silently drops the global scales of NVFP4 experts, and gives nonsense"
    if len(expert_schemes) > 1:
        return "it decodes all experts with one scheme, and these have several"
    if expert_schemes & {FP8_BLOCK, INT8, MXFP8}:
        return "it cannot decode these experts"
    if any(weight.is_table and scheme != FLOAT for weight, scheme in schemes.items()):
        return "it cannot load a quantized embedding"
    return None
