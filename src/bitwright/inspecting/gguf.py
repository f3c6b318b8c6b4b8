"""Inspect a GGUF model from its headers."""

import math

from bitwright.formats.gguf.container import GgufModel
from bitwright.inspecting.summary import Inspection, Item, problem, summarize, total
from bitwright.model.graph.roles import role_of


def gguf_items(model: GgufModel) -> list[Item]:
    """Return an item for each tensor, with its ggml type for a scheme."""
    return [
        Item(role_of(name), tensor.kind, math.prod(tensor.shape), tensor.nbytes, name)
        for name, tensor in model.tensors.items()
    ]


def inspect_gguf(model: GgufModel) -> Inspection:
    """Summarize a model's tensors by role, and report the parts that are missing or cut short."""
    result = summarize("GGUF", next(iter(model.parts)), model.architecture, gguf_items(model))
    counts = {"files": len(model.parts), "layers": model.get(".block_count"), "experts": model.get(".expert_count")}
    result.counts = {name: value for name, value in counts.items() if type(value) is int}
    result.totals = total("split.tensors.count", model.get("split.tensors.count"), len(model.tensors))
    result.problems = problem("Parts are missing", model.missing) + problem("Files are cut short", model.truncated)
    if chunks := model.get("quantize.imatrix.chunks_count"):
        result.notes.append(f"It was rounded with an importance matrix from {chunks} chunks of text.")
    return result
