"""The faults that a GGUF file can have, beside those of its shards and biases."""

from bitwright.auditing.checks.missing import Traits, check_missing
from bitwright.auditing.checks.vocabulary import check_vocabulary
from bitwright.auditing.results import Finding, finding
from bitwright.formats.gguf.container import GgufModel
from bitwright.model.graph.roles import Role, layer_of, role_of
from bitwright.store.header import FLOAT_DTYPES

_CONVERT = "Convert the model again."
_GATED = ("llama", "qwen2", "qwen3", "qwen3moe", "olmoe", "granite", "granitemoe", "gemma", "gemma2", "gemma3")


def check_gguf(model: GgufModel) -> list[Finding]:
    routers = {n: t.kind for n, t in model.tensors.items() if role_of(n) in (Role.ROUTER, Role.SELECTION_BIAS)}
    quantized = [name for name, kind in routers.items() if kind not in FLOAT_DTYPES]
    narrowed = [name for name, kind in routers.items() if kind in ("BF16", "F16")]
    remedy, layers = "Keep routers in F32, as llama.cpp's own quantizer does.", model.get(".block_count")
    present = {layer_of(name) for name in model.tensors} - {None}
    wrong = type(layers) is int and len(present) != layers and not model.missing
    whole = "general.architecture" in model.fields  # the first part holds the metadata
    no_tokens, no_template = (
        [key] if whole and model.get(key) is None else []
        for key in ("tokenizer.ggml.tokens", "tokenizer.chat_template")
    )
    counted = f"It declares {layers} blocks, and has {len(present)}."
    return [
        *finding("router-quantized", "error", quantized, "Routers are quantized.", remedy),
        *finding("router-narrowed", "warning", narrowed, "Routers are stored in 16 bits.", remedy),
        *finding("config-mismatch", "error", ["block_count"] * wrong, counted, _CONVERT),
        *finding("tokenizer-missing", "warning", no_tokens, "There is no tokenizer.", _CONVERT),
        *finding("template-missing", "info", no_template, "There is no chat template.", _CONVERT),
        *(_check_missing(model, layers) if type(layers) is int and not wrong and not model.missing else ()),
        *check_vocabulary(model),
    ]


def _check_missing(model: GgufModel, layers: int) -> list[Finding]:
    predictors = model.get(".nextn_predict_layers")
    sizes = (model.get(".attention.head_count"), model.get(".feed_forward_length"))
    traits = Traits(
        layers=layers - (predictors if type(predictors) is int else 0),
        gated=model.architecture in _GATED,
        shares_keys=model.get(".attention.shared_kv_layers") is not None or model.architecture == "gemma4",
        uneven=any(isinstance(size, list) and 0 in size for size in sizes),
        untied=True,
    )
    return check_missing({name: tensor.shape for name, tensor in model.tensors.items()}, traits)
