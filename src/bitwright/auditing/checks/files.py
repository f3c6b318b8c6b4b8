"""Files that are missing, cut short or left over."""

from concurrent.futures import ThreadPoolExecutor

from bitwright.auditing.results import Finding, finding
from bitwright.formats.declaration import mapping
from bitwright.model.roles import TOWERS, role_of
from bitwright.store.layout import INDEX, SINGLE, TOKENIZERS, Checkpoint

_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_CHAT_WORDS = ("instruct", "chat", "-it", "thinking")
_COPY = "Copy the file from the original model."


def check_shards(checkpoint: Checkpoint) -> list[Finding]:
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
        misplaced, surplus = [], [*checkpoint.shards, *surplus]
        left_over = f"There are two sets of weights. Transformers loads {SINGLE}, and other loaders the shards or both."
        remedy = f"Remove the older set: either {SINGLE}, or the shards and their index."
    return [
        *finding("shard-missing", "error", checkpoint.missing_shards, "Shards that should be here are not.", again),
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
    store = checkpoint.store
    sees = any(key in checkpoint.config for key in ("vision_config", "audio_config")) and any(
        role_of(name) in TOWERS for name in checkpoint.tensors
    )
    with ThreadPoolExecutor() as pool:
        has_tokenizer, has_template, has_processor = pool.map(
            lambda files: any(map(store.exists, files)), (TOKENIZERS, _TEMPLATES, _PROCESSORS)
        )
    findings = []
    if not has_tokenizer:
        findings += finding("tokenizer-missing", "warning", ["tokenizer.json"], "There is no tokenizer.", _COPY)
    if not has_template and not (checkpoint.side_object("tokenizer_config.json") or {}).get("chat_template"):
        if any(word in store.name.rpartition("/")[2].lower() for word in _CHAT_WORDS):
            message = "There is no chat template, though the name is that of a chat model."
            findings += finding("template-missing", "warning", _TEMPLATES[:1], message, _COPY)
        else:
            remedy = f"For a chat model: {_COPY}"
            findings += finding("template-missing", "info", _TEMPLATES[:1], "There is no chat template.", remedy)
    if sees and not has_processor:
        message = "The model has a vision or audio tower, but no processor config to prepare its input."
        findings += finding("processor-missing", "warning", _PROCESSORS[:1], message, _COPY)
    return findings
