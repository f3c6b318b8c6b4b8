"""How each format's runtime holds a model's KV cache, and the command that sets it up."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from bitwright.formats.base import Format
from bitwright.formats.gguf.convert.builtin import ARCHITECTURES
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.hf.vllm import serve_command
from bitwright.formats.mlx.format import Mlx
from bitwright.formats.mlx.names import WHOLE_LATENT
from bitwright.model.graph.cache import CacheLayer, cache_layers
from bitwright.model.graph.settings import count

#: Model types whose sliding layers keep only their window. In others the cache is counted for the whole context.
WINDOWED = ("gemma3", "gemma3n", "gemma4", "gpt_oss", "cohere2")
MLX_WINDOWED = (*WINDOWED, "afmoe", "exaone4", "exaone_moe", "olmo3")
#: Model types whose attention in mlx-lm can read a quantized cache.
MLX_QUANTIZED = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"),
    *("granitemoe", "olmoe", "glm4_moe", "lfm2", "lfm2_moe"),
)


@dataclass(frozen=True)
class CachePrecision:
    """One setting of the cache. It holds for the keys and values of every layer."""

    bits: int
    #: Bits for each value, with its share of the scales.
    stored: float
    #: AXQuant's plans want one even where there are no scales.
    group: int = 64
    flags: str = ""


@dataclass(frozen=True)
class RuntimeMemory:
    name: str
    #: To be run in the output folder, with `context` and `batch` filled in.
    command: str | None
    layers: list[CacheLayer]
    #: From the most exact.
    precisions: tuple[CachePrecision, ...] = (CachePrecision(16, 16),)
    #: How many tokens of a prompt it may be told to read at once, from the fastest.
    batches: tuple[int, ...] = (512, 256, 128, 64)
    #: The cache is allocated in whole steps of so many tokens.
    step: int = 256
    #: Whether attention may hold the scores of all heads, for a batch against the whole context.
    holds_scores: bool = False
    advice: str | None = None


def runtime_of(target: Format) -> RuntimeMemory:
    return _RUNTIMES[target.name](target)


def context_to_fit(target: Format, asked: int | None, default: int) -> int:
    """Return the context for `--fit`: the one asked for, or else `default` within the limits of the model."""
    longest = target.inventory.longest(default)
    if not isinstance(target, Gguf):
        return asked or longest
    window, short_context = target.run_settings.window, target.run_settings.short_context
    if asked and window and asked > window:
        raise target.refuse(
            f"llama.cpp ignores its sliding window, and would be wrong beyond {window} tokens",
            f"Use --context {window}, or --to autoround",
        )
    return asked or min(longest, window or longest, short_context or longest)


def _llama_cpp(target: Format) -> RuntimeMemory:
    """Only metadata from llama.cpp's own converter names a window. Quantized values need flash attention.

    Unless told not to, it saves gigabytes of earlier prompts, and up to 32 copies of what it cannot rewind.
    """
    layers = _layers(target, (*WINDOWED, "gemma2") if _kind(target) not in ARCHITECTURES else ())
    quantized = [CachePrecision(bits, bits + 0.5, 32, f"-ctk q{bits}_0 -ctv q{bits}_0") for bits in (8, 4)]
    command = "llama-cli -m model.gguf -c {context} -ub {batch} -fa on --cache-ram 0"
    command += " --ctx-checkpoints 0" * any(layer.window or layer.state_bytes for layer in layers)
    return RuntimeMemory(
        "llama.cpp", command, layers, (CachePrecision(16, 16), *(quantized if _in_groups(layers, 32) else ()))
    )


def _mlx(target: Format) -> RuntimeMemory:
    """The cache has the dtype of the model. mlx-lm cannot quantize a sliding one, and mlx-vlm spares some layers."""
    config = target.inventory.config
    assert isinstance(target, Mlx)
    package = target.loaders()[0].replace("-", "_")
    slides = "sliding_attention" in (config.get("layer_types") or ())
    layers = _layers(target, MLX_WINDOWED, expanded=target.graph.model_type in WHOLE_LATENT)
    width = torch.finfo(target.activation_dtype).bits
    group = 64 if _in_groups(layers, 64) else 32
    precisions = [CachePrecision(16, width)]
    if package == "mlx_lm" and _kind(target) in MLX_QUANTIZED and _in_groups(layers, group) and not slides:
        flags = f"--kv-group-size {group} --quantized-kv-start 0"
        precisions += [
            CachePrecision(bits, bits + 2 * width / group, group, f"--kv-bits {bits} {flags}") for bits in (8, 4)
        ]
    command = f"{package}.generate --model . --prompt Hello --prefill-step-size {{batch}}"
    return RuntimeMemory(package.replace("_", "-"), command, layers, tuple(precisions), holds_scores=True)


def _vmlx(target: Format) -> RuntimeMemory:
    """It runs MLX's models, and quantizes only the prefixes that it stores, never the cache in use."""
    mlx = _mlx(target)
    command = "vmlx serve . --max-prompt-tokens {context} --prefill-step-size {batch} --disable-prefix-cache"
    return replace(mlx, name="vMLX", command=command, precisions=mlx.precisions[:1])


def _vllm(target: Format) -> RuntimeMemory:
    layers = _layers(target, (*WINDOWED, "gemma2", "mistral"))
    fp8 = [CachePrecision(8, 8, flags="--kv-cache-dtype fp8")] if _in_groups(layers, 1) else []
    serve = serve_command(target.options.model_copy(update={"kv_cache": None}))
    return RuntimeMemory(
        "vLLM",
        f"{serve} --max-model-len {{context}} --max-num-seqs 1 --max-num-batched-tokens {{batch}}",
        layers,
        tuple(fp8) if fp8 and target.options.kv_cache else (CachePrecision(16, 16), *fp8),
        batches=(2048,),
        step=16,
        advice="vLLM takes only the share of a GPU that --gpu-memory-utilization allows, so that must hold all this.",
    )


def _cactus(target: Format) -> RuntimeMemory:
    advice = "Cactus sets up its own cache, which may be smaller: it is counted here in full."
    return RuntimeMemory("Cactus", None, _layers(target, (), expanded=True), batches=(256,), advice=advice)


def _kind(target: Format) -> str:
    return target.graph.model_type.removesuffix("_text")


def _layers(target: Format, windowed: tuple[str, ...], *, expanded: bool = False) -> list[CacheLayer]:
    """Transformers' layers, less the savings that the runtime does not make: a window, or keeping only the latent."""
    layers, config = cache_layers(target.inventory), target.inventory.config
    if _kind(target) not in windowed:
        layers = [replace(layer, window=None) for layer in layers]
    if expanded:
        head = sum(count(config, key) or 0 for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        width = head * (count(config, "num_attention_heads") or 1)
        layers = [replace(c, per_token=max(width, c.per_token)) if c.kind == "latent" else c for c in layers]
    return layers


def _in_groups(layers: list[CacheLayer], group: int) -> bool:
    """Whether all that grows is ordinary keys and values, in heads that the group divides."""
    return all(layer.kind != "latent" and not layer.compressed and layer.head % group == 0 for layer in layers)


_RUNTIMES: dict[str, Callable[[Format], RuntimeMemory]] = {
    "gguf": _llama_cpp,
    "mlx": _mlx,
    "jang": _vmlx,
    "autoround": _vllm,
    "compressed-tensors": _vllm,
    "cactus": _cactus,
}
