"""What `--to` may name: a format, or a runtime that stands for its format. This module needs no torch."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bitwright.errors import BitwrightError

DEFAULT_FORMAT = "mlx"
FORMAT_NAMES = ("mlx", "jang", "autoround", "compressed-tensors", "cactus", "gguf")

LLAMA_CPP = "llama.cpp"
OLLAMA = "Ollama"
LM_STUDIO = "LM Studio"
TRANSFORMERS = "Transformers"
VLLM = "vLLM"
SGLANG = "SGLang"
MLX_LM = "mlx-lm"
MLX_VLM = "mlx-vlm"
VMLX = "vMLX"


class Target(NamedTuple):
    """A format, and the runtime that was named in its place, if one was."""

    format: str
    runtime: str | None = None


#: By the name that `--to` takes.
RUNTIMES = {
    "ollama": Target("gguf", OLLAMA),
    "llama.cpp": Target("gguf", LLAMA_CPP),
    "lmstudio": Target("gguf", LM_STUDIO),
    "vllm": Target("compressed-tensors", VLLM),
    "sglang": Target("compressed-tensors", SGLANG),
    "transformers": Target("compressed-tensors", TRANSFORMERS),
    "mlx-lm": Target("mlx", MLX_LM),
    "mlx-vlm": Target("mlx", MLX_VLM),
    "vmlx": Target("jang", VMLX),
}

#: What other tools call their methods, each with what gives the same kind of file here.
_METHODS = {
    "gptq": "GPTQ's layout is --to autoround --bits 4",
    "awq": "AWQ's layout is not written, but its 4-bit weights with 16-bit activations are --to vllm --bits 4",
    "w4a16": "W4A16 is --to vllm --bits 4",
    "w8a16": "W8A16 is --to vllm --bits 8",
    "w8a8": "W8A8 is --to vllm --bits int8, or --bits fp8",
    "w4a4": "W4A4 is --to vllm --bits nvfp4",
    "int4": "INT4 is --bits 4",
    "fp8dynamic": "FP8_DYNAMIC is --to vllm --bits fp8",
}

_SERVED = ("autoround", "compressed-tensors")
_ONLY_FOR_SERVERS = "{flag} is for vLLM and SGLang. Use --to compressed-tensors or --to autoround."
#: The options that only some formats take: those formats, and the error for any other.
_LIMITED = {
    "hadamard": (
        ("gguf", "jang"),
        "The runtimes of {format} would ignore the rotation of --hadamard. Use it with --to gguf or --to jang.",
    ),
    "metadata_from": (("gguf",), "--metadata-from gives a GGUF file its metadata. Use it with --to gguf."),
    "tensor_parallel": (_SERVED, _ONLY_FOR_SERVERS.format(flag="--tensor-parallel")),
    "kv_cache": (
        ("compressed-tensors",),
        "{format} has no place for the scales of --kv-cache. Use it with --to compressed-tensors.",
    ),
    "llama_cpp": (("gguf",), "--llama-cpp names the converter for GGUF files. Use it with --to gguf."),
    "split": (("gguf",), "--split divides a GGUF file, and {format} has shards of its own. Drop it."),
    "ignore_speed": (("gguf",), "--ignore-speed is for GGUF, and {format} is chosen by loss alone. Drop it."),
    "imatrix": (("gguf",), "--imatrix names tensors as a GGUF does. Use it with --to gguf."),
    "save_imatrix": (("gguf",), "--save-imatrix names tensors as a GGUF does. Use it with --to gguf."),
    "baseline": (
        ("gguf", "mlx"),
        "--baseline runs llama.cpp's or mlx-lm's own tool. Use it with --to gguf or --to mlx.",
    ),
    "host_memory": (("gguf",), "--host-memory places experts as llama.cpp does. Use it with --to llama.cpp."),
}


def _spelling(name: str) -> str:
    return re.sub(r"[\s._-]", "", name.lower())


_TARGETS = {_spelling(name): Target(name) for name in FORMAT_NAMES}
_TARGETS |= {_spelling(name): target for name, target in RUNTIMES.items()}


def find_target(name: str) -> Target:
    """Return what `--to` names, in any letter case and with any separators, or refuse it."""
    if _spelling(name) in _TARGETS:
        return _TARGETS[_spelling(name)]
    said = f"{name!r} is not a format that can be written."
    if equivalent := equivalent_of(name):
        raise BitwrightError(f"{said} {equivalent}.")
    raise BitwrightError(
        f"{said} Use --to with one of: {', '.join(FORMAT_NAMES)}. It also takes a runtime: {', '.join(RUNTIMES)}."
    )


def name_of(target: Target) -> str:
    """Return the value of `--to` that gives a target."""
    return next((name for name, known in RUNTIMES.items() if known == target), target.format)


def equivalent_of(method: str) -> str | None:
    """Return a clause on how to get what another tool calls by this name, or None if the name is not known."""
    return _METHODS.get(_spelling(method))


def mismatched_options(target: Target, options: Mapping[str, Any]) -> Iterator[str]:
    """Yield an error for each of these options that is set, and that the target cannot take."""
    given = {name for name, value in options.items() if value is not None and value is not False}
    for option, (formats, error) in _LIMITED.items():
        if option in given and target.format not in formats:
            yield error.format(format=target.format)
    if options.get("hardware") == "cpu":
        if target.format != "gguf":
            yield "--hardware cpu holds a GGUF's types to their speed in llama.cpp. Use it with --to gguf."
    elif "hardware" in given and target.format not in _SERVED:
        yield _ONLY_FOR_SERVERS.format(flag="--hardware with a GPU's name")
    if target.runtime in (OLLAMA, LM_STUDIO):
        if "hadamard" in given:
            yield f"No release of {target.runtime} is known to apply --hadamard. Drop it, or use --to llama.cpp."
        if "host_memory" in given:
            yield f"{target.runtime} cannot be given the placement of --host-memory. Use --to llama.cpp."
    if {"rotate", "metadata_from"} <= given:
        yield "--rotate changes the norms, which --metadata-from would put back. Drop one of them."
