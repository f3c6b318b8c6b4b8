"""Find the faults that a GGUF file can have, beside those of its shards and biases."""

from bitwright.auditing.checks.missing import Traits, check_missing
from bitwright.auditing.checks.vocabulary import check_vocabulary
from bitwright.auditing.results import Finding, finding
from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.hadamard_keys import PREFIX, is_guarded, read_keys
from bitwright.model.graph.roles import Role, layer_of, role_of
from bitwright.store.header import FLOAT_DTYPES

_TOKENS = "tokenizer.ggml.tokens"
_TEMPLATE = "tokenizer.chat_template"
_CONVERT = "Convert the model again."
#: The MLPs of these architectures are known to have a gate.
_GATED = ("llama", "qwen2", "qwen3", "qwen3moe", "olmoe", "granite", "granitemoe", "gemma", "gemma2", "gemma3")


def check_gguf(model: GgufModel) -> list[Finding]:
    """Return the findings on a GGUF's routers, rotation, blocks, weights and vocabulary."""
    findings = _check_routers(model) + _check_hadamard(model)

    layers = model.get(".block_count")
    present = {layer_of(name) for name in model.tensors} - {None}
    can_count_blocks = type(layers) is int and not model.missing
    if can_count_blocks and len(present) != layers:
        message = f"It declares {layers} blocks, and has {len(present)}."
        findings += finding("config-mismatch", "error", ["block_count"], message, _CONVERT)

    # The metadata is in the first part, which may be missing.
    if "general.architecture" in model.fields:
        if model.get(_TOKENS) is None:
            findings += finding("tokenizer-missing", "warning", [_TOKENS], "There is no tokenizer.", _CONVERT)
        if model.get(_TEMPLATE) is None and not model.get(".pooling_type"):
            findings += finding("template-missing", "info", [_TEMPLATE], "There is no chat template.", _CONVERT)

    if can_count_blocks and len(present) == layers:
        findings += _check_missing(model, layers)
    return findings + check_vocabulary(model)


def _check_routers(model: GgufModel) -> list[Finding]:
    routing = (Role.ROUTER, Role.SELECTION_BIAS)
    kinds = {name: tensor.kind for name, tensor in model.tensors.items() if role_of(name) in routing}
    quantized = [name for name, kind in kinds.items() if kind not in FLOAT_DTYPES]
    narrowed = [name for name, kind in kinds.items() if kind in ("BF16", "F16")]
    remedy = "Keep routers in F32, as llama.cpp's own quantizer does."
    return [
        *finding("router-quantized", "error", quantized, "Routers are quantized.", remedy),
        *finding("router-narrowed", "warning", narrowed, "Routers are stored in 16 bits.", remedy),
    ]


def _check_hadamard(model: GgufModel) -> list[Finding]:
    try:
        keys = read_keys(model)
    except BitwrightError as error:
        return finding("rotation-ignored", "error", [PREFIX.removesuffix(".")], str(error), _CONVERT)
    if not keys:
        return []
    remedy = "Run it only in a llama.cpp that applies the transform."
    if is_guarded(model):
        message = "Weights are stored under a Hadamard transform. Older builds of llama.cpp refuse the file."
        return finding("rotation-needs-loader", "info", keys.names, message, remedy)
    message = "Weights are stored under a Hadamard transform. Older builds of llama.cpp ignore that, and give nonsense."
    return finding("rotation-needs-loader", "warning", keys.names, message, remedy)


def _check_missing(model: GgufModel, layers: int) -> list[Finding]:
    mtp_layers = model.get(".nextn_predict_layers")
    sizes = (model.get(".attention.head_count"), model.get(".feed_forward_length"))
    traits = Traits(
        layers=layers - (mtp_layers if type(mtp_layers) is int else 0),
        gated=model.architecture in _GATED,
        shares_keys=model.get(".attention.shared_kv_layers") is not None or model.architecture == "gemma4",
        uneven=any(isinstance(size, list) and 0 in size for size in sizes),
        untied=True,
    )
    return check_missing({name: tensor.shape for name, tensor in model.tensors.items()}, traits)
