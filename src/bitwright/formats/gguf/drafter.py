"""A multi-token-prediction block that would stop a runtime from loading the model goes to a file of its own.

That file is the drafter, with which llama.cpp decodes speculatively.
"""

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
    stems = {stem_of(name) for name in names if name.endswith(".gguf")}
    prefixed = (name for name in names if name.startswith(DRAFTER_PREFIX) and name.endswith(".gguf"))
    return sorted(name for name in prefixed if stem_of(name).removeprefix(DRAFTER_PREFIX) in stems)


def stem_of(name: str) -> str:
    """Return a GGUF file's name without its suffix, and without the number of a part."""
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name)


def drafting_tensors(names: Collection[str], layers: int) -> set[str]:
    """Return the tensors of the blocks that follow a model's own `layers`."""
    drafting = set()
    for name in names:
        block = re.match(r"blk\.(\d+)\.", name)
        if block and int(block[1]) >= layers:
            drafting.add(name)
    return drafting


def without_drafter(architecture: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata of the same model without its multi-token-prediction blocks."""
    count_key = f"{architecture}.block_count"
    drafting_key = f"{architecture}.nextn_predict_layers"
    if not metadata.get(drafting_key):
        return dict(metadata)
    blocks = metadata[count_key]
    layers = blocks - metadata[drafting_key]

    kept = dict(metadata)
    del kept[drafting_key]
    kept[count_key] = layers
    for key, value in metadata.items():
        # A list of rotary sections may have as many entries as there are blocks by chance.
        is_setting = key.startswith(f"{architecture}.") and not key.endswith("sections")
        if is_setting and isinstance(value, list) and len(value) == blocks:
            kept[key] = value[:layers]
    return kept
