"""Say which releases of Ollama load a GGUF, and set the sampling in which its defaults depart from the source's."""

import re
import shutil
import subprocess
from collections.abc import Collection, Mapping
from typing import Any

from bitwright.formats.gguf.releases import BUILD

#: The release that the files are tested in, and the first that runs every model in llama.cpp's server (b9452).
TESTED_RELEASE = "0.24.0"
SERVER_RELEASE = "0.30.0"

#: Architectures that b9222 runs and the tested release does not. It crashes on the last three.
_LACKING = """deepseek2-ocr exaone-moe glm-dsa hunyuan_vl jais2 kimi-linear maincoder mellum mimo2 mistral4 paddleocr
plamo3 step35 llama4 qwen3vl qwen3vlmoe""".split()  # noqa: SIM905
#: The tested release runs these in an engine of its own, whose YaRN is not the source's.
_OTHER_YARN = ("mistral3", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe")
#: The tested release lacks these ggml types.
_LATER_TYPES = ("NVFP4", "Q1_0")
#: The projectors with which the tested release answers about a picture. Others stop the model, or crash it.
_TESTED_PROJECTORS = ("gemma3", "pixtral", "qwen2vl_merger", "qwen2.5vl_merger")

#: What Transformers samples with where generation_config.json is silent. Ollama's own are 0.8, 40 and 0.9.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_SAMPLERS = (*_SAMPLING_DEFAULTS, "min_p", "typical_p")
#: Each penalty of generation_config.json, and Ollama's name for it.
_PENALTIES = {
    "repetition_penalty": "repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}


def why_server_release(
    architecture: str, metadata: Mapping[str, Any], tensors: Collection[str], kinds: Collection[str]
) -> str | None:
    """Name what the tested release cannot load in a model's file, whose tensors have the ggml types `kinds`."""
    if architecture in _LACKING:
        return f"its architecture ({architecture})"
    if architecture == "glm4moe" and "blk.0.attn_q.bias" not in tensors:
        return "its attention without biases"
    if architecture != "glm4moe" and metadata.get(f"{architecture}.nextn_predict_layers"):
        return "its multi-token-prediction block, which --drop-mtp leaves out"
    if late := [kind for kind in _LATER_TYPES if kind in kinds]:
        return f"its tensors of type {late[0]}"
    return None


def has_other_yarn(architecture: str, metadata: Mapping[str, Any]) -> bool:
    """Tell whether the tested release would scale a model's rotary embedding otherwise than the source does."""
    return architecture in _OTHER_YARN and metadata.get(f"{architecture}.rope.scaling.type") == "yarn"


def is_early_release_installed() -> bool:
    """Tell whether the Ollama on the PATH, or its running server, predates `SERVER_RELEASE`."""
    program = shutil.which("ollama")
    if not program:
        return False
    try:
        said = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=5, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    found = re.search(r"version is (\d+)\.(\d+)\.(\d+)", said)
    return bool(found and [*map(int, found.groups())] < [*map(int, SERVER_RELEASE.split("."))])


def tested_release_takes(projectors: Collection[str]) -> bool:
    """Tell whether the tested release runs towers with all of these projectors."""
    return set(projectors) <= set(_TESTED_PROJECTORS)


def requirement(feature: str | None) -> str:
    """Return the card's sentence, for a model of which `feature` needs the later release, if anything does."""
    if feature:
        return f"It needs Ollama {SERVER_RELEASE} or later, for {feature}."
    return f"Ollama {TESTED_RELEASE} is the oldest release known to load it."


def unknown_support(feature: str) -> str:
    """Return the caution for a model of which `feature` needs a later llama.cpp than the tested one."""
    return f"No release of Ollama is known to load it: it needs a llama.cpp later than b{BUILD}, for {feature}."


def sampling_parameters(generation: Mapping[str, Any], context: int) -> dict[str, float]:
    """Return the Modelfile's parameters for a source with this generation_config.json, in a context of so many tokens.

    A source that says nothing about sampling keeps Ollama's samplers, but never gets its repetition penalty.
    """
    numbers = {key: value for key, value in generation.items() if type(value) in (int, float) and abs(value) < 2**31}
    samplers = {key: numbers[key] for key in _SAMPLERS if numbers.get(key, -1) >= 0}
    if generation.get("do_sample") is False:
        samplers["temperature"] = 0.0
    elif samplers or generation.get("do_sample"):
        samplers = _SAMPLING_DEFAULTS | samplers
    parameters = {key: int(value) if key == "top_k" else float(value) for key, value in samplers.items()}

    penalties = {name: float(numbers[key]) for key, name in _PENALTIES.items() if numbers.get(key)}
    if penalties.get("repeat_penalty", 0) <= 0:
        penalties["repeat_penalty"] = 1.0
    if penalties != {"repeat_penalty": 1.0}:  # Ollama looks back over 64 tokens, and Transformers over all.
        penalties["repeat_last_n"] = context
    return parameters | penalties
