"""What vLLM and SGLang run: on which GPUs, split how, and started by which command."""

import json
from collections.abc import Iterable, Iterator, Mapping

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from bitwright.codecs.scheme import FLOAT, FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NATIVE, NVFP4, Scheme
from bitwright.formats.hf.fusion import fused_set
from bitwright.formats.memory import WINDOWED, CachePrecision, RuntimeMemory, can_quantize_cache, runtime_layers
from bitwright.formats.options import Options
from bitwright.formats.targets import SGLANG, TRANSFORMERS, VLLM
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight

#: The key of a caution that leaves vLLM on offer for other GPUs.
VLLM_ON_BLACKWELL = "vLLM on Blackwell"
#: The oldest releases that the written files have been held to.
RELEASES = {TRANSFORMERS: "5.27.1", VLLM: "0.32.0", SGLANG: "1.0.1"}
#: The schemes that each generation of GPU multiplies as they are. It runs the others with 16-bit activations.
MULTIPLIES = {
    "ampere": (INT8,),
    "hopper": (INT8, FP8, FP8_BLOCK),
    "blackwell": tuple(scheme for scheme in NATIVE if scheme != INT8),  # CUTLASS has no INT8 kernel for it
}
#: The integer widths of Marlin, which are all that SGLang runs.
MARLIN_BITS = (4, 8)

#: SGLang needs this flag where shared experts have other schemes than the routed ones.
NO_SHARED_FUSION = "--disable-shared-experts-fusion"

#: The linears of which every GPU holds a whole copy.
_REPLICATED = ("q_a_proj", "kv_a_proj_with_mqa")
#: The types of encoder that vLLM has classes for.
_ENCODERS = ("bert", "roberta", "xlm-roberta", "modernbert")
#: The settings with which vLLM makes a scoring head of two rows of the language model's.
_AS_QWEN_RERANKER = json.dumps(
    {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
)


def serve_command(options: Options) -> str:
    """Return the command that serves an output in vLLM, when it is run in the output folder."""
    command = "vllm serve ."
    if options.tensor_parallel:
        command += f" --tensor-parallel-size {options.tensor_parallel}"
    if options.kv_cache:
        command += f" --kv-cache-dtype {options.kv_cache}"
    return command


def pooling_flags(inventory: Inventory) -> tuple[str, ...]:
    """Return the flags with which vLLM serves a model's vectors or scores, and not its text."""
    if not inventory.readout:
        return ()
    return "--runner", "pooling", *(("--hf-overrides", _AS_QWEN_RERANKER) if inventory.readout.answers else ())


def why_not_pooled(inventory: Inventory) -> dict[str, str]:
    """Map each server that is not known to run an embedder, a reranker or a classifier to the reason."""
    readout = inventory.readout
    model_type = inventory.graph.model_type
    if not readout:
        return {}
    if readout.answers:
        reasons = {SGLANG: "it would serve this reranker as a model that generates"}
        is_qwens = model_type == "qwen3" and len(readout.answers) == 2
        return reasons if is_qwens else dict.fromkeys((VLLM, SGLANG), reasons[SGLANG])
    if model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return {}
    reasons = {SGLANG: "it is not known to load a quantized encoder"}
    return reasons if model_type in _ENCODERS else reasons | {VLLM: f"it has no class for {model_type}"}


def sglang_command(options: Options, caution: str) -> str:
    """Return the same for SGLang. The output's `caution` for it may name a flag that it needs."""
    command = "python -m sglang.launch_server --model-path ."
    if options.tensor_parallel:
        command += f" --tp-size {options.tensor_parallel}"
    if options.kv_cache:
        command += " --kv-cache-dtype fp8_e4m3"
    return f"{command} {NO_SHARED_FUSION}" if NO_SHARED_FUSION in caution else command


def vllm_memory(inventory: Inventory, options: Options) -> RuntimeMemory:
    """Describe vLLM's cache for a model. With `--kv-cache`, only the FP8 cache is offered."""
    layers = runtime_layers(inventory, (*WINDOWED, "gemma2", "mistral"))
    precisions: tuple[CachePrecision, ...] = (CachePrecision(16, 16),)
    if can_quantize_cache(layers, 1):
        fp8 = CachePrecision(8, 8, flags="--kv-cache-dtype fp8")
        precisions = (fp8,) if options.kv_cache else (*precisions, fp8)
    # The chosen precision brings its own flag.
    serve = serve_command(options.model_copy(update={"kv_cache": None}))
    return RuntimeMemory(
        VLLM,
        f"{serve} --max-model-len {{context}} --max-num-seqs 1 --max-num-batched-tokens {{batch}}",
        layers,
        precisions,
        batches=(2048,),
        step=16,
        advice="vLLM takes only the share of a GPU that --gpu-memory-utilization allows, so that must hold all this.",
    )


class Shards:
    """A model's matrices as each GPU holds them, when tensor parallelism splits them so many `ways`."""

    def __init__(self, inventory: Inventory, ways: int) -> None:
        self.ways = ways
        self.heads = count(inventory.config, "num_attention_heads", "n_head") or ways
        self.key_heads = count(inventory.config, "num_key_value_heads") or self.heads
        self._fused_rows: dict[str, float] = {}
        for weight in inventory.weights.values():
            if weight.roundable:
                name = fused_set(weight.module) or weight.name
                self._fused_rows[name] = self._fused_rows.get(name, 0) + sum(self.rows(weight))

    @property
    def even(self) -> bool:
        """Whether the heads split evenly. Key-value heads are repeated if they are fewer than the GPUs."""
        return self.heads % self.ways == 0 and (self.key_heads % self.ways == 0 or self.ways % self.key_heads == 0)

    def columns(self, weight: Weight) -> float:
        """Return the columns on each GPU. Output projections are split by columns, as any linear of a tower may be."""
        return weight.shape[-1] / (self.ways if weight.writes_residual or weight.role in TOWERS else 1)

    def rows(self, weight: Weight) -> list[float]:
        """Return the rows on each GPU, for each of the parts that a server loads the weight as."""
        rows = weight.shape[-2]
        key_ways = min(self.ways, self.key_heads)
        if weight.writes_residual or weight.part in _REPLICATED:
            return [rows]
        if weight.part == "qkv_proj":
            head_dim = rows / (self.heads + 2 * self.key_heads)
            query_rows = head_dim * self.heads / self.ways
            key_rows = head_dim * self.key_heads / key_ways
            return [query_rows, key_rows, key_rows]
        if weight.part in ("gate_up_proj", "input_linear"):
            half = rows / 2 / self.ways
            return [half, half]
        return [rows / (key_ways if weight.part in ("k_proj", "v_proj") else self.ways)]

    def fused_rows(self, weight: Weight) -> float:
        """Return the rows on each GPU of the fused linear that a weight is part of."""
        return self._fused_rows[fused_set(weight.module) or weight.name]

    def hold_blocks(self, weight: Weight, side: int) -> bool:
        """Say whether each GPU's part of a weight is made of whole square blocks with this side."""
        # Only the last rows of a linear whose rows are all on every GPU may end within a block.
        may_end_in_block = (weight.writes_residual and not weight.stacked) or weight.part == "kv_a_proj_with_mqa"
        rows_fit = may_end_in_block or all(rows % side == 0 for rows in self.rows(weight))
        return self.columns(weight) % side == 0 and rows_fit


def marlin_has_tile(rows: float, columns: float) -> bool:
    """Say whether Marlin multiplies a matrix of this shape. Its tiles are 64 by 128, either way round."""
    return rows % 64 == 0 and columns % 64 == 0 and (rows % 128 == 0 or columns % 128 == 0)


def humming_widths(schemes: Iterable[Scheme]) -> list[int]:
    """List the integer widths among these schemes that vLLM runs only through the optional Humming kernels."""
    return sorted({scheme.bits for scheme in schemes if not scheme.name and scheme.bits not in MARLIN_BITS})


def sglang_lacks(schemes: Mapping[Weight, Scheme], options: Options) -> Iterator[str]:
    """Yield a phrase for each weight whose scheme SGLang has no kernel for."""
    for weight, scheme in schemes.items():
        if scheme != FLOAT and weight.is_table:
            yield "a quantized embedding"
        elif not scheme.name and scheme.bits not in MARLIN_BITS:
            yield "integers of other widths than 4 and 8 bits"
        elif weight.stacked and scheme in (MXFP8, INT8):
            yield f"{scheme} experts"
        elif scheme in (MXFP8, FP8_BLOCK) and (options.weights_only or weight.role is Role.HEAD):
            yield f"{scheme} with 16-bit activations"
        elif scheme in (NVFP4, MXFP4) and weight.part == "kv_b_proj":
            yield f"kv_b_proj in {scheme}"
