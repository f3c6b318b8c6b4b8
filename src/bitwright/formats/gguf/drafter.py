"""The file of a multi-token-prediction block that would stop a runtime from loading the model's own file."""

import re
from collections.abc import Collection, Mapping
from typing import Any

#: By this prefix to the model's file name, llama.cpp finds the drafter in a repository.
DRAFTER_PREFIX = "mtp-"
#: Ollama 0.24 takes these architectures' block for one more layer, and fails. llama.cpp loads it from either file.
APART = ("qwen35", "qwen35moe")
#: A drafter's file needs these tensors of the model too.
SHARED = ("token_embd.weight", "output_norm.weight", "output.weight")


def drafter_files(names: Collection[str]) -> list[str]:
    """Return those of a folder's files that draft for another of them. A model's own name may have the prefix too."""
    stems = {_stem(name) for name in names if name.endswith(".gguf")}
    prefixed = (name for name in names if name.startswith(DRAFTER_PREFIX) and name.endswith(".gguf"))
    return sorted(name for name in prefixed if _stem(name).removeprefix(DRAFTER_PREFIX) in stems)


def _stem(name: str) -> str:
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name)


def drafting_tensors(names: Collection[str], layers: int) -> set[str]:
    """Return the tensors of the blocks that follow a model's own `layers`."""
    return {name for name in names if (block := re.match(r"blk\.(\d+)\.", name)) and int(block[1]) >= layers}


def without_drafter(architecture: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata of the same model without its multi-token-prediction blocks."""
    count_key, drafting_key = (f"{architecture}.{key}" for key in ("block_count", "nextn_predict_layers"))
    if not metadata.get(drafting_key):
        return dict(metadata)
    blocks = metadata[count_key]
    layers = blocks - metadata[drafting_key]

    def shortened(key: str, value: Any) -> Any:
        per_block = key.startswith(f"{architecture}.") and not key.endswith("sections")
        return value[:layers] if per_block and isinstance(value, list) and len(value) == blocks else value

    return {key: shortened(key, value) for key, value in metadata.items() if key != drafting_key} | {count_key: layers}
