"""MLX's affine and float modes, as mlx-lm and mlx-vlm load them."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.named import named_codec
from bitwright.codecs.scalar import Scalar
from bitwright.codecs.scheme import FLOAT, MXFP4, MXFP8, NVFP4, TERNARY, Scheme
from bitwright.formats.base import Contents, Description, Format, Runtime
from bitwright.formats.memory import (
    WINDOWED,
    CachePrecision,
    RuntimeMemory,
    can_quantize_cache,
    model_family,
    runtime_layers,
)
from bitwright.formats.mlx.config import is_known_type, mlx_config, pooling_head, why_not_mlx_lm
from bitwright.formats.mlx.drafter import NO_MTP, add_drafter, drafter_tensors
from bitwright.formats.mlx.limits import INSTEAD
from bitwright.formats.mlx.names import WHOLE_LATENT, is_shifted_norm, loaded_as, mlx_name, to_mlx
from bitwright.formats.mlx.runtime import RELEASES, installed, installed_with
from bitwright.formats.options import Options
from bitwright.formats.targets import MLX_LM, MLX_VLM
from bitwright.model.graph.roles import Role
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.rotation import why_not
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.store.layout import CONFIG
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.text.tokenizer import Tokenizer
from bitwright.textfiles import write_json

#: MLX's float modes. Every other scheme is in its affine mode.
MODES = (MXFP4, NVFP4, MXFP8)
#: The loaders that have no tied head, so that a tied table is stored twice.
_NEVER_TIED = """deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 gemma3 glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe
glm_moe_dsa gpt_oss helium hy_v4 idefics2 idefics3 kimi_k25 llama4 llava_next mimo_v2_flash mistral_large4 mllama
muse_glimmer phi qwen2_moe smolvlm solar_open stablelm""".split()  # noqa: SIM905
#: Model types whose sliding layers keep only their window in MLX.
_WINDOWED = (*WINDOWED, "afmoe", "exaone4", "exaone_moe", "olmo3")
#: Model types whose attention in mlx-lm can read a quantized cache.
_QUANTIZED_CACHE = """llama mistral mixtral qwen2 qwen3 qwen3_moe qwen3_5 qwen3_5_moe granitemoe olmoe glm4_moe lfm2
lfm2_moe""".split()  # noqa: SIM905


class Mlx(Format):
    """An MLX checkpoint. Its scales are in the model's dtype, since any other makes MLX compute in float32."""

    name = "mlx"
    bit_widths: tuple[int, ...] = (2, 3, 4, 5, 6, 8)
    default_group = 64
    metadata: ClassVar[dict[str, str]] = {"format": "mlx"}
    no_mtp = NO_MTP
    other_scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float16, torch.float32)
    #: Whether zero-centred norms are stored with their 1 added.
    shifts_norms = True
    #: Whether multi-token-prediction blocks are copied to a file of their own.
    writes_drafter: ClassVar[bool] = True

    def __init__(self, inventory: Inventory, options: Options) -> None:
        super().__init__(inventory, options)
        self._config, notices = mlx_config(self)
        self._record_notices(notices)
        #: The weights that the output leaves out, because the model never runs them.
        self._unused = pooling_head(self)
        if options.rotate and self.writes_drafter and drafter_tensors(inventory) and not why_not(inventory):
            raise self.refuse(
                "its multi-token-prediction block shares the head under another norm, so it cannot be rotated with it",
                "Add --drop-mtp, or drop --rotate",
            )
        if not self.loaders():
            tested = " and ".join(f"{loader} {release}" for loader, release in RELEASES.items())
            raise self.refuse(f"{tested} lack this type", f"{INSTEAD}, or install a release of either that has it")

    @property
    def activation_dtype(self) -> torch.dtype:
        """The dtype that MLX computes in, and so that of the cache. It promotes those of the floats and the scales."""
        return torch.promote_types(TORCH_DTYPES[self.inventory.dtype], self.scale_dtype)

    def check_source(self, weights: Weights, tokenizer: Callable[[], Tokenizer]) -> tuple[Self, list[str]]:
        biases = (weight for name, weight in self.inventory.weights.items() if name.endswith("e_score_correction_bias"))
        if self.graph.model_type == "ernie4_5_moe" and any(weights.load(bias).any() for bias in biases):
            raise self.refuse("MLX drops its routers' selection bias", "Use --to autoround")
        return super().check_source(weights, tokenizer)

    def loaders(self) -> tuple[str, ...]:
        """Name the packages that may load the whole model, the usual one first. mlx-lm discards towers."""
        loaders = (MLX_VLM,) if self.inventory.has_towers or why_not_mlx_lm(self) else (MLX_LM, MLX_VLM)
        if is_known_type(self.graph.model_type):
            return loaders
        return tuple(loader for loader in loaders if installed_with(loader, self.graph.model_type))

    def runtimes(self) -> list[Runtime]:
        return installed(self.loaders(), Mlx, must_pass=not is_known_type(self.graph.model_type))

    def runtime_memory(self) -> RuntimeMemory:
        """Describe MLX's cache, which has the dtype of the activations.

        mlx-lm cannot quantize a sliding cache. mlx-vlm spares some layers, so it is offered no quantized cache.
        """
        loader = self.loaders()[0]
        layers = runtime_layers(self.inventory, _WINDOWED, expands_latent=self.graph.model_type in WHOLE_LATENT)
        float_bits = torch.finfo(self.activation_dtype).bits
        precisions = [CachePrecision(16, float_bits)]
        group = 64 if can_quantize_cache(layers, 64) else 32
        slides = "sliding_attention" in (self.inventory.config.get("layer_types") or ())
        reads_quantized = loader == MLX_LM and model_family(self.inventory) in _QUANTIZED_CACHE
        if reads_quantized and can_quantize_cache(layers, group) and not slides:
            for bits in (8, 4):
                flags = f"--kv-bits {bits} --kv-group-size {group} --quantized-kv-start 0"
                precisions.append(CachePrecision(bits, bits + 2 * float_bits / group, group, flags))
        package = loader.replace("-", "_")
        command = f"{package}.generate --model . --prompt Hello --prefill-step-size {{batch}}"
        return RuntimeMemory(loader, command, layers, tuple(precisions), holds_scores=True)

    def cautions(self, schemes: Mapping[Weight, Scheme]) -> dict[str, str]:
        reason = None if self.inventory.has_towers else why_not_mlx_lm(self)
        return {MLX_LM: f"Load it with {MLX_VLM}, not {MLX_LM} {RELEASES[MLX_LM]}: {reason}."} if reason else {}

    def requirements(self, schemes: Mapping[Weight, Scheme], *, is_split: bool = False) -> dict[str, str]:
        loader = self.loaders()[0]
        if is_known_type(self.graph.model_type):
            return {loader: f"{loader} {RELEASES[loader]} is the oldest release known to load it."}
        needed = f"It needs a release of {loader} that has {self.graph.model_type}, which {RELEASES[loader]} lacks."
        return {loader: needed}

    def why_not_quantizable(self, weight: Weight) -> str | None:
        if weight.name in self._unused:
            return "left out: the model never runs its tower's pooling head, and MLX has no place for it"
        if weight.part == "kv_b_proj" and self.graph.model_type not in WHOLE_LATENT:
            return "MLX holds it as two halves, one of them transposed, and would round it again"
        if self.graph.model_type == "ergo" and weight.part in ("lm_head", "wo"):
            return "mlx-vlm casts activations to the dtype of this matrix"
        # A router with one of these beside its weight is a module of its own in MLX, and not a linear.
        siblings = (f"{weight.module}.{leaf}" for leaf in ("e_score_correction_bias", "expert_bias", "tid2eid"))
        if weight.role is Role.ROUTER and any(name in self.inventory.weights for name in siblings):
            return "MLX cannot quantize this family's routers"
        return super().why_not_quantizable(weight)

    def schemes(self, weight: Weight) -> list[Scheme]:
        affine = super().schemes(weight)
        return [*affine, *MODES] if affine else []

    def unit(self, weight: Weight) -> str:
        return loaded_as(self.graph.model_type, mlx_name(self.graph, weight))

    def nbytes(self, weight: Weight, scheme: Scheme) -> int:
        return super().nbytes(weight, scheme) * self.copies(weight)

    def codec(self, weight: Weight, scheme: Scheme) -> Codec:
        if scheme in MODES:  # Only experts may have a global scale, and MLX cannot apply it on a CPU.
            return named_codec(scheme, self.scale_dtype, global_scale=False)
        return Scalar(scheme.bits, scheme.group, self.scale_dtype)

    @property
    def needs_head(self) -> bool:
        """Whether the loader cannot tie its head, so that a tied table is stored twice."""
        return self.graph.model_type in _NEVER_TIED

    def copies(self, weight: Weight) -> int:
        """Return how often a weight is stored: never if it is unused, and twice for a table that cannot be tied."""
        if weight.name in self._unused:
            return 0
        is_tied_table = weight.name == self.inventory.ties.get(self.graph.head)
        return 2 if is_tied_table and self.needs_head else 1

    def modules(self, weight: Weight) -> list[str]:
        """Name the MLX modules that hold a weight. Two modules are copies of a tied table, or else gate and up."""
        module = mlx_name(self.graph, weight).removesuffix(".weight")
        if weight.part == "input_linear" and module.endswith("gate_up_proj"):
            return [module.replace("gate_up", half) for half in ("gate", "up")]
        head = "language_model.lm_head" if module.startswith("language_model.") else "lm_head"
        return [module, head][: self.copies(weight)]

    def _name_leaves(self, weight: Weight, leaves: Tensors) -> Tensors:
        """Put a weight's tensors under its modules' names. Each module gets a copy of them, or else its half."""
        modules = self.modules(weight)
        is_halved = len(modules) > self.copies(weight)
        named = {}
        for index, module in enumerate(modules):
            for leaf, tensor in leaves.items():
                named[f"{module}.{leaf}"] = tensor.chunk(len(modules))[index] if is_halved else tensor
        return named

    def pack(self, weight: Weight, scheme: Scheme, parts: Tensors, basis: Basis | None, expert: int | None) -> Tensors:
        codes = parts.pop("codes")
        if scheme != TERNARY:  # JANG's packed ternary stays in bytes.
            codes = codes.view(torch.uint32)
        if scheme in MODES:
            parts = {"scales": parts["scales"].view(torch.uint8)}
        return self._name_leaves(weight, {"weight": codes, **parts})

    def keep(self, weight: Weight, values: Tensor, expert: int | None) -> Tensors:
        if weight.name in self._unused:
            return {}
        if self.shifts_norms and is_shifted_norm(self.graph.model_type, weight.name):
            values = values.float() + 1
        values = values.to(TORCH_DTYPES[self.float_dtype(weight)])
        if len(self.modules(weight)) > 1:
            return self._name_leaves(weight, {"weight": values})
        return to_mlx(self.inventory, weight, values)

    def config(self, contents: Contents) -> dict[str, Any]:
        """Return the output's config. The commonest scheme is its default, and every matrix is listed even so."""
        parameters: Counter[Scheme] = Counter()
        entries: dict[str, Any] = {}
        for name, (scheme,) in contents.schemes.items():
            weight = self.inventory.weights[name]
            if scheme != FLOAT:
                parameters[scheme] += weight.parameters
                stored_modules = self.modules(weight)
                loaded_modules = [loaded_as(self.graph.model_type, module) for module in stored_modules]
                entries |= dict.fromkeys(stored_modules + loaded_modules, self.entry(scheme))
            elif len(weight.shape) > 1:
                for stored in contents.outcomes[name][0].stored_as:
                    if stored.endswith(".weight"):
                        entries[stored.removesuffix(".weight")] = False
        if not parameters:
            return self._config
        commonest, _ = parameters.most_common(1)[0]
        quantization = self.entry(commonest) | entries
        return self._config | {"quantization": quantization, "quantization_config": quantization}

    def entry(self, scheme: Scheme) -> dict[str, Any]:
        """Return how the config states a scheme. It has all three keys, since an entry inherits none of them."""
        return {"group_size": scheme.group, "bits": scheme.bits, "mode": scheme.name if scheme in MODES else "affine"}

    def describe(self, contents: Contents) -> Description:
        config = self.config(contents)
        description = add_drafter(contents, self.inventory, config)
        write_json(contents.folder / CONFIG, config)
        return description
