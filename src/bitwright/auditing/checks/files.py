"""Find files that are missing, cut short or left over."""

import re
from concurrent.futures import ThreadPoolExecutor

from bitwright.auditing.results import Finding, finding
from bitwright.formats.read.config import mapping
from bitwright.model.graph.roles import TOWERS, role_of
from bitwright.store.layout import INDEX, MAX_SHARDS, SINGLE, TOKENIZERS, Checkpoint
from bitwright.store.side_files import TEMPLATE, TEMPLATE_HOLDERS

_NUMBERED = re.compile(r"(.*-)(\d{5,6})(-of-(\d{5,6})\.safetensors)")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_CHAT_WORDS = ("instruct", "chat", "-it", "thinking")
_COPY = "Copy the file from the original model."


def absent_shards(checkpoint: Checkpoint) -> list[str]:
    """Return the missing shards: those that the index lists or, without one, that the other shards' names count."""
    numbered = list(filter(None, map(_NUMBERED.fullmatch, checkpoint.shards)))
    if checkpoint.missing_shards or checkpoint.index is not None or not numbered:
        return checkpoint.missing_shards
    prefix, digits, suffix, total = numbered[0].groups()
    first = min(1, *(int(match[2]) for match in numbered))  # Some exporters count from 0.
    numbers = range(first, first + min(int(total), MAX_SHARDS))
    files = (f"{prefix}{number:0{len(digits)}d}{suffix}" for number in numbers)
    return [file for file in files if file not in checkpoint.shards]


def check_shards(checkpoint: Checkpoint) -> list[Finding]:
    """Return the findings on missing, truncated and surplus shards, and on an index that disagrees with them."""
    again = "Fetch or upload these files again."
    truncated = (file for file, shard in checkpoint.shards.items() if shard.truncated)
    surplus = checkpoint.surplus_shards()
    listed = {name: str(file) for name, file in mapping(mapping(checkpoint.index).get("weight_map")).items()}
    unread = {*checkpoint.missing_shards, *(file for file, shard in checkpoint.shards.items() if not shard.tensors)}
    misplaced = [
        name
        for name, file in listed.items()
        if file not in unread and (name not in checkpoint.tensors or checkpoint.tensors[name].file != file)
    ]
    misplaced += [name for name in checkpoint.tensors if checkpoint.index is not None and name not in listed]
    left_over = "The index leaves these files out, but loaders that ignore it, such as mlx-lm, will load them."
    remedy = "Remove them."
    if SINGLE in checkpoint.shards and listed and set(listed.values()) <= set(surplus):
        misplaced = []
        surplus = [*checkpoint.shards, *surplus]
        left_over = f"There are two sets of weights. Transformers loads {SINGLE}, and other loaders the shards or both."
        remedy = f"Remove the older set: either {SINGLE}, or the shards and their index."
    return [
        *finding("shard-missing", "error", absent_shards(checkpoint), "Shards that should be here are not.", again),
        *finding("shard-truncated", "error", truncated, "Shards are shorter than their headers say.", again),
        *finding(
            "index-stale",
            "error",
            misplaced,
            "The index does not say where these tensors really are.",
            f"Write {INDEX} anew from the shards.",
        ),
        *finding(
            "tensor-repeated",
            "error",
            checkpoint.repeated_tensors(),
            "Tensors are in more than one shard, and loaders differ in which they take.",
            "Remove the stale shard.",
        ),
        *finding("shard-surplus", "warning", surplus, left_over, remedy),
    ]


def check_side_files(checkpoint: Checkpoint) -> list[Finding]:
    """Return the findings on a missing tokenizer, chat template or processor."""
    store = checkpoint.store
    declares_towers = any(key in checkpoint.config for key in ("vision_config", "audio_config"))
    is_multimodal = declares_towers and any(role_of(name) in TOWERS for name in checkpoint.tensors)
    with ThreadPoolExecutor() as pool:
        has_tokenizer, has_template, has_processor = pool.map(
            lambda files: any(map(store.exists, files)), (TOKENIZERS, [TEMPLATE], _PROCESSORS)
        )
    findings = []
    if not has_tokenizer:
        findings += finding("tokenizer-missing", "warning", ["tokenizer.json"], "There is no tokenizer.", _COPY)
    embedded_templates = (mapping(checkpoint.side_object(file)).get("chat_template") for file in TEMPLATE_HOLDERS)
    if not has_template and not any(embedded_templates):
        if any(word in store.name.rpartition("/")[2].lower() for word in _CHAT_WORDS):
            message = "There is no chat template, though the name is that of a chat model."
            findings += finding("template-missing", "warning", [TEMPLATE], message, _COPY)
        else:
            remedy = f"For a chat model: {_COPY}"
            findings += finding("template-missing", "info", [TEMPLATE], "There is no chat template.", remedy)
    if is_multimodal and not has_processor:
        message = "The model has a vision or audio tower, but no processor config to prepare its input."
        findings += finding("processor-missing", "warning", _PROCESSORS[:1], message, _COPY)
    return findings
