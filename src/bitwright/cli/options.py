"""Arguments and options that several commands share."""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, signature
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from bitwright.formats.targets import FORMAT_NAMES, RUNTIMES

FORMATS = ", ".join(FORMAT_NAMES)

_EXAMPLES = """\b
bitwright quantize Qwen/Qwen3-8B --to ollama
bitwright quantize Qwen/Qwen3-8B --to mlx --fit 8GB
bitwright quantize Qwen/Qwen3-8B --to vllm --bits fp8
"""
ROOT_HELP = f"Quantize a language model for your runtime, and measure what was lost.\n\n{_EXAMPLES}"
QUANTIZE_HELP = f"{_EXAMPLES}\nMeasure a model, quantize it, and check the result. Exits with 1 if a check fails."

# Each of these makes an option in one panel of the help.
_main = partial(Option, rich_help_panel="Where it will run")
_size = partial(Option, rich_help_panel="Size (give one, or none for the format's usual size)")
_quality = partial(Option, rich_help_panel="Quality")
_tensors = partial(Option, rich_help_panel="Particular tensors")
_run = partial(Option, rich_help_panel="Running")
_publishing = partial(Option, rich_help_panel="Publishing")
_serving = partial(Option, rich_help_panel="vLLM and SGLang")
_gguf = partial(Option, rich_help_panel="GGUF")

_Text = str | None
_Count = int | None
_TO = f"A runtime: {', '.join(RUNTIMES)}. Or a format: {FORMATS}."
_HOST = "With --fit for a GPU: the host's memory, for the experts that the GPU has no room for."
_EFFORT = "quick uses no calibration; max is closer, and takes several times as long."
_CALIBRATION = (
    "Text, JSON Lines, CSV, Parquet, a folder, a Hub data set, or `self`: the model's own text, which is the default. "
    "`built-in` is the built-in passages alone. Repeat it to mix them evenly."
)
_LIKE = "As large as llama.cpp's preset, such as Q4_K_M. Repeat for a ladder."
_PRECISION = "The arithmetic of measuring. auto takes bfloat16 where that is faster."
_ROTATE = "Fold rotations and channel scales into the weights. It loses less, but the source's adapters no longer fit."
_REFIT = "At max effort, also distil the `norms` or the `routers`. Repeat it for both."
_HARDWARE = "The GPUs that will serve it, which decide what a budget may mix. For GGUF, cpu keeps it fast there."
_LOW_BITS = "Let a budget take 2 and 3 bits for vLLM's formats, 1 bit and ternary for JANG, and Q2_0 for GGUF."


class _Name(str):
    """A string that counts as a path, since the Python API takes a list of plain strings for the text itself."""

    def __fspath__(self) -> str:
        return str(self)


def _at_most_one(values: list[str] | None) -> list[str] | None:
    if values and len(values) > 1:
        raise BadParameter("it takes one value, and a second would replace the first. Give it once.")
    return values


def _one_of(*values: str) -> dict[str, Any]:
    """Return the settings of an option with a few values. A wrong one is reported later, with any other mistakes."""
    return {"metavar": "|".join(values), "autocompletion": lambda: list(values)}


#: An input that someone may expect to add up when it is repeated. It arrives as a list of one.
_single = partial(Option, callback=_at_most_one)
SINGLE = ("adapter", "text", "images")

Model = Annotated[
    str, Argument(metavar="MODEL", help="A folder or a float GGUF: its path, its URL or its Hub id[@revision].")
]
Output = Annotated[str, Option("--output", "-o", metavar="FOLDER", help="A new folder for the result.")]
OptionalOutput = Annotated[
    _Text, _main("--output", "-o", metavar="FOLDER", help="A new folder.", show_default="named after the model")
]
Adapter = Annotated[list[str] | None, _single(metavar="FOLDER", help="A LoRA adapter to merge, from PEFT or mlx_lm.")]
Scored = Annotated[list[str] | None, _single(metavar="FILE", help="Text to score on.", show_default="built in")]
Images = Annotated[list[str] | None, _single(metavar="FILE", help="Pictures, or chats with some, to score answers on.")]
PlanFile = Annotated[_Text, _size("--plan", metavar="FILE", help="Carry out this plan file.")]
Name = Annotated[_Text, _publishing("--name", metavar="NAME", help="The files' stem, as in NAME-Q4_K_M.gguf.")]
BaseModel = Annotated[_Text, _publishing(metavar="ID", help="The source's Hub id, for the card and the GGUF.")]
Split = Annotated[_Text, _publishing(metavar="SIZE", help="The largest GGUF part, such as 48GB.")]
Imatrix = Annotated[_Text, _gguf(metavar="FILE", help="llama.cpp's importance matrix, in place of any text.")]
SaveImatrix = Annotated[bool, _gguf("--save-imatrix", help="Also write imatrix.gguf, for llama-quantize.")]
Baseline = Annotated[bool, _publishing("--baseline", help="Also score llama.cpp's or mlx-lm's own file, for the card.")]
Pins = Annotated[
    list[str] | None, _tensors("--set", metavar="GLOB=BITS[/GROUP]", help="Pin tensors by hand. Repeatable.")
]
LlamaCpp = Annotated[_Text, _gguf(metavar="DIR", help="A llama.cpp checkout, whose converter to use for GGUF.")]
LowBits = Annotated[bool, _tensors("--low-bits", help=_LOW_BITS)]
Seed = Annotated[_Count, _run(help="For sampled text and gradient probes.", show_default="0")]
MaxMemory = Annotated[_Text, _run(metavar="SIZE", help="Stay within this much memory.")]
Device = Annotated[_Text, _run("--device", metavar="DEVICE", help="cpu, cuda or mps.", show_default="the fastest")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Html = Annotated[_Text, Option(metavar="FILE", help="Also write a report for the browser to this new file.")]

#: The options of both `quantize` and `plan`, by the names of those functions' arguments.
_JOB: dict[str, Any] = {
    "to": Annotated[_Text, _main(metavar="RUNTIME", help=_TO, show_default="mlx")],
    "adapter": Adapter,
    "bpw": Annotated[list[float] | None, _size(help="At most this many bits per weight, all in. Repeat for a ladder.")],
    "size": Annotated[_Text, _size("--size", metavar="SIZE", help="At most this large, such as 700MB.")],
    "bits": Annotated[_Text, _size("--bits", metavar="BITS", help="One width for every matrix; or fp8, nvfp4, etc.")],
    "group_size": Annotated[_Count, _size(help="Columns per scale, with --bits.")],
    "fit": Annotated[_Text, _size(metavar="SIZE", help="Weights, KV cache and buffers fit in this memory.")],
    "context": Annotated[_Count, _size(help="Tokens of KV cache, with --fit.", show_default="8192")],
    "host_memory": Annotated[_Text, _size(metavar="SIZE", help=_HOST)],
    "like": Annotated[list[str] | None, _size(metavar="PRESET", help=_LIKE)],
    "max_kl": Annotated[float | None, _size(help="The smallest size measured to have at most this KL.")],
    "pins": Pins,
    "towers": Annotated[_Text, _tensors(metavar="BITS[/GROUP]", help="Quantize vision and audio towers too.")],
    "policy": Annotated[_Text, _tensors(metavar="NAME", help="Floors by role: axquant.")],
    "ignore_speed": Annotated[bool, _gguf("--ignore-speed", help="Choose GGUF types by their loss alone.")],
    "rotate": Annotated[bool, _quality("--rotate", help=_ROTATE)],
    "refit": Annotated[list[str] | None, _quality(metavar="KIND", help=_REFIT)],
    "low_bits": LowBits,
    "hadamard": Annotated[_Count, _quality(metavar="BLOCK", help="Rotate GGUF or JANG weights in such blocks.")],
    "centre_biases": Annotated[bool, _tensors("--centre-biases", help="Shift selection biases to survive a cast.")],
    "drop_mtp": Annotated[bool, _tensors("--drop-mtp", help="Leave out multi-token-prediction blocks.")],
    "metadata_from": Annotated[_Text, _gguf(metavar="FILE", help="A float GGUF of this model, for its metadata.")],
    "llama_cpp": LlamaCpp,
    "hardware": Annotated[_Text, _main(**_one_of("cpu", "ampere", "hopper", "blackwell"), help=_HARDWARE)],
    "tensor_parallel": Annotated[_Count, _serving(metavar="N", help="The files must split over so many GPUs.")],
    "weights_only": Annotated[bool, _serving("--weights-only", help="Leave activations in 16 bits.")],
    "kv_cache": Annotated[_Text, _serving(**_one_of("fp8"), help="Store scales for a cache of this type.")],
    "effort": Annotated[_Text, _quality(**_one_of("quick", "standard", "max"), help=_EFFORT, show_default="standard")],
    "calibration": Annotated[list[str] | None, _quality(metavar="FILE", help=_CALIBRATION, parser=_Name)],
    "tokens": Annotated[_Count, _quality(help="Calibration tokens: 32768, or more for a large model.")],
    "seed": Seed,
    "work_dir": Annotated[_Text, _run(metavar="FOLDER", help="Keep measurements here, to reuse for other sizes.")],
    "max_memory": MaxMemory,
    "max_disk": Annotated[_Text, _run(metavar="SIZE", help="For the work folder and a streamed source together.")],
    "device": Device,
    "precision": Annotated[_Text, _run(**_one_of("auto", "float32", "bfloat16"), help=_PRECISION, show_default="auto")],
    "ray": Annotated[_Text, _run(metavar="ADDRESS", help="Run on this Ray cluster, or on `local`.")],
    "json": Json,
}


def with_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `quantize` and `plan` share to a command, in place of its last parameter, `**job_options`.

    Typer reads a command's options from its signature.
    """
    *declared, _ = signature(command).parameters.values()
    shared = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=False if kind.__origin__ is bool else None, annotation=kind)
        for name, kind in _JOB.items()
    ]
    command.__signature__ = signature(command).replace(parameters=[*declared, *shared])  # type: ignore[attr-defined]
    command.__annotations__ |= _JOB
    return command
