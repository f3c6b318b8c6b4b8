"""Inspect a safetensors checkpoint from its headers."""

from collections import Counter

from bitwright.formats.read.config import mapping
from bitwright.formats.read.layout import StoredLayout, StoredWeight, read_stored_layout
from bitwright.inspecting.summary import Inspection, Item, Total, problem, summarize, total
from bitwright.model.graph.roles import Role, is_mtp, role_of
from bitwright.model.graph.settings import EXPERT_COUNT, TOP_K, count
from bitwright.store.layout import Checkpoint


def inspect_checkpoint(checkpoint: Checkpoint) -> Inspection:
    """Summarize a checkpoint's weights by role, and report those that are missing or cannot be decoded."""
    layout = read_stored_layout(checkpoint)
    config = checkpoint.config
    kind = f"{layout.declaration.method} checkpoint" if layout.declaration else "checkpoint"
    result = summarize(kind, checkpoint.store.name, config.get("model_type"), checkpoint_items(layout))
    counts = {
        "shards": len(checkpoint.shards),
        "stored_tensors": len(checkpoint.tensors),
        "layers": count(config, "num_hidden_layers"),
        "experts": count(config, *EXPERT_COUNT),
        "experts_per_token": count(config, *TOP_K),
    }
    result.counts = {name: value for name, value in counts.items() if value}
    result.totals = _index_total(checkpoint)
    result.problems = [
        *problem("Shards are missing", checkpoint.missing_shards),
        *problem("Shards are cut short", (file for file, shard in checkpoint.shards.items() if shard.truncated)),
        *problem(
            "Cannot be decoded",
            (f"{weight.name} ({weight.fault})" for weight in layout.weights.values() if weight.fault),
        ),
    ]
    if any(weight.quantized and role_of(weight.name) is Role.ROUTER for weight in layout.weights.values()):
        result.notes.append("Routers are quantized, which changes the experts that tokens reach. See `audit`.")
    if any(weight.packing == "other" for weight in layout.weights.values()):
        result.notes.append("Some tensors are in an unfamiliar packing, so their parameters are estimates.")
    for inputs, linears in Counter(weight.inputs for weight in layout.weights.values() if weight.inputs).items():
        result.notes.append(f"The inputs of {linears:,} matrices are rounded to {inputs}.")
    if layout.declaration and layout.declaration.fp8_cache:
        result.notes.append("Keys and values are cached in FP8.")
    if any(weight.packing == "nvfp4" and role_of(weight.name) is Role.EXPERT for weight in layout.weights.values()):
        result.notes.append("Do not load it in Transformers, which silently drops the global scales of NVFP4 experts.")
    if _is_tied(layout):
        result.notes.append("The output head is tied to the embedding, and its parameters count once.")
    return result


def checkpoint_items(layout: StoredLayout) -> list[Item]:
    """Return an item for each weight. A head that repeats the embedding counts its bytes, but no parameters."""
    layers = count(layout.checkpoint.config, "num_hidden_layers")
    tied = _is_tied(layout)
    return [_item(layout, weight, layers, tied) for weight in layout.weights.values()]


def _is_tied(layout: StoredLayout) -> bool:
    has_embedding = any(role_of(name) is Role.EMBEDDING for name in layout.weights)
    return layout.checkpoint.config.get("tie_word_embeddings") is True and has_embedding


def _item(layout: StoredLayout, weight: StoredWeight, layers: int | None, tied: bool) -> Item:
    role = Role.MTP if is_mtp(weight.name, layers) else role_of(weight.name)
    repeated = tied and role is Role.HEAD and len(weight.shape) == 2
    return Item(role, layout.label(weight), 0 if repeated else weight.parameters, weight.nbytes, weight.name)


def _index_total(checkpoint: Checkpoint) -> list[Total]:
    """Check the index's total size. Most tools state the tensors' bytes there, and some state the files'."""
    stated = mapping(mapping(checkpoint.index).get("metadata")).get("total_size")
    files = sum(shard.size for shard in checkpoint.shards.values())
    return total("index total_size", stated, files if stated == files else checkpoint.nbytes)
