"""The file of a multi-token-prediction block that would stop a runtime from loading the model's own file."""

import re
from collections.abc import Collection

#: By this prefix to the model's file name, llama.cpp finds the drafter in a repository.
DRAFTER_PREFIX = "mtp-"


def drafter_files(names: Collection[str]) -> list[str]:
    """Return those of a folder's files that draft for another of them. A model's own name may have the prefix too."""
    stems = {_stem(name) for name in names if name.endswith(".gguf")}
    prefixed = (name for name in names if name.startswith(DRAFTER_PREFIX) and name.endswith(".gguf"))
    return sorted(name for name in prefixed if _stem(name).removeprefix(DRAFTER_PREFIX) in stems)


def _stem(name: str) -> str:
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name)
