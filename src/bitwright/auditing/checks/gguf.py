"""The faults that a GGUF file can have, beside those of its shards and biases."""

from bitwright.auditing.results import Finding, finding
from bitwright.formats.gguf.container import GgufModel
from bitwright.model.roles import Role, layer_of, role_of
from bitwright.store.header import FLOAT_DTYPES

_CONVERT = "Convert the model again."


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
    ]
