"""The formats that Bitwright writes, and the check that a format takes the options it was given."""

from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.cactus.format import Cactus
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.hf.autoround import AutoRound
from bitwright.formats.hf.compressed_tensors import CompressedTensors
from bitwright.formats.jang.format import Jang
from bitwright.formats.mlx.format import Mlx
from bitwright.formats.options import Options

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (Mlx, Jang, AutoRound, CompressedTensors, Cactus, Gguf)}

_ONLY_FOR_SERVERS = "{flag} is for vLLM and SGLang. Use --to compressed-tensors or --to autoround."
#: The options that only some formats take, each with the error for a format that lacks it in `takes_options`.
REFUSALS = {
    "hadamard": "The runtimes of {format} would ignore the rotation of --hadamard. Use it with --to gguf or --to jang.",
    "metadata_from": "--metadata-from gives a GGUF file its metadata. Use it with --to gguf.",
    "hardware": _ONLY_FOR_SERVERS.format(flag="--hardware with a GPU's name"),
    "tensor_parallel": _ONLY_FOR_SERVERS.format(flag="--tensor-parallel"),
    "kv_cache": "{format} has no place for the scales of --kv-cache. Use it with --to compressed-tensors.",
    "llama_cpp": "--llama-cpp names the converter for GGUF files. Use it with --to gguf.",
    # These two are not fields of `Options`, so the code that reads them calls `check_option`.
    "split": "--split divides a GGUF file, and {format} has shards of its own. Drop it.",
    "ignore_speed": "--ignore-speed is for GGUF, and {format} is chosen by loss alone. Drop it.",
}


def format_named(name: str, options: Options) -> type[Format]:
    """Return the class of the format that `--to` names, after checking that it takes the options which are set."""
    if name not in FORMATS:
        raise BitwrightError(
            f"{name!r} is not a format that can be written. Use --to with one of: {', '.join(FORMATS)}."
        )
    format_class = FORMATS[name]
    if options.hardware == "cpu" and format_class is not Gguf:
        raise BitwrightError("--hardware cpu holds a GGUF's types to their speed in llama.cpp. Use it with --to gguf.")
    if options.hardware not in (None, "cpu") and format_class is Gguf:
        raise BitwrightError(REFUSALS["hardware"])
    for option in REFUSALS:
        if option in Options.model_fields and getattr(options, option) is not None:
            check_option(format_class, option)
    if options.rotate and options.metadata_from is not None:
        raise BitwrightError("--rotate changes the norms, which --metadata-from would put back. Drop one of them.")
    return format_class


def check_option(format_class: type[Format], option: str) -> None:
    """Refuse an option of `REFUSALS` that the user gave, unless the format takes it."""
    if option not in format_class.takes_options:
        raise BitwrightError(REFUSALS[option].format(format=format_class.name))
