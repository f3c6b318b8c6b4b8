"""A checkpoint, from its headers."""

from collections import Counter

from bitwright.formats.read.config import mapping
from bitwright.formats.read.layout import StoredLayout, StoredWeight, read_stored_layout
from bitwright.inspecting.summary import Inspection, Item, Total, problem, summarize, total
from bitwright.model.graph.roles import Role, is_mtp, role_of
from bitwright.model.graph.settings import EXPERT_COUNT, TOP_K, count
from bitwright.store.layout import Checkpoint


def inspect_checkpoint(checkpoint: Checkpoint) -> Inspection:
    survey, config = read_stored_layout(checkpoint), checkpoint.config
    kind = f"{survey.declaration.method} checkpoint" if survey.declaration else "checkpoint"
    result = summarize(kind, checkpoint.store.name, config.get("model_type"), checkpoint_items(survey))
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
        *problem("Cannot be decoded", (f"{w.name} ({w.fault})" for w in survey.weights.values() if w.fault)),
    ]
    if any(weight.quantized and role_of(weight.name) is Role.ROUTER for weight in survey.weights.values()):
        result.notes.append("Routers are quantized, which changes the experts that tokens reach. See `audit`.")
    if any(weight.packing == "other" for weight in survey.weights.values()):
        result.notes.append("Some tensors are in an unfamiliar packing, so their parameters are estimates.")
    for inputs, linears in Counter(weight.inputs for weight in survey.weights.values() if weight.inputs).items():
        result.notes.append(f"The inputs of {linears:,} matrices are rounded to {inputs}.")
    if survey.declaration and survey.declaration.fp8_cache:
        result.notes.append("Keys and values are cached in FP8.")
    if any(weight.packing == "nvfp4" and role_of(weight.name) is Role.EXPERT for weight in survey.weights.values()):
        result.notes.append("Do not load it in Transformers, which silently drops the global scales of NVFP4 experts.")
    if _is_tied(survey):
        result.notes.append("The output head is tied to the embedding, and its parameters count once.")
    return result


def checkpoint_items(survey: StoredLayout) -> list[Item]:
    layers, tied = count(survey.checkpoint.config, "num_hidden_layers"), _is_tied(survey)
    return [_item(survey, weight, layers, tied) for weight in survey.weights.values()]


def _is_tied(survey: StoredLayout) -> bool:
    has_embedding = any(role_of(name) is Role.EMBEDDING for name in survey.weights)
    return survey.checkpoint.config.get("tie_word_embeddings") is True and has_embedding


def _item(survey: StoredLayout, weight: StoredWeight, layers: int | None, tied: bool) -> Item:
    role = Role.MTP if is_mtp(weight.name, layers) else role_of(weight.name)
    repeated = tied and role is Role.HEAD and len(weight.shape) == 2
    return Item(role, survey.label(weight), 0 if repeated else weight.parameters, weight.nbytes, weight.name)


def _index_total(checkpoint: Checkpoint) -> list[Total]:
    """Most tools state the tensors' bytes; some state the files'."""
    stated = mapping(mapping(checkpoint.index).get("metadata")).get("total_size")
    files = sum(shard.size for shard in checkpoint.shards.values())
    return total("index total_size", stated, files if stated == files else checkpoint.nbytes)
