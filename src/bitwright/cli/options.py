"""Arguments and options that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

FORMATS = "mlx, jang, autoround, compressed-tensors, cactus, gguf"

_SIZE, _QUALITY, _TENSORS, _RUN = "Size (give one)", "Quality", "Particular tensors", "Running"

Model = Annotated[str, Argument(metavar="MODEL", help="A folder, or a Hub id with an optional @revision.")]
To = Annotated[str | None, Option(metavar="FORMAT", help=f"The runtime's format: {FORMATS}.", show_default="mlx")]
Bpw = Annotated[float | None, Option(help="At most this many bits per weight, all in.", rich_help_panel=_SIZE)]
Size = Annotated[
    str | None, Option("--size", metavar="SIZE", help="At most this large, such as 700MB.", rich_help_panel=_SIZE)
]
Bits = Annotated[
    str | None,
    Option("--bits", metavar="BITS", help="One width for every matrix; or ternary, or mxfp4.", rich_help_panel=_SIZE),
]
GroupSize = Annotated[int | None, Option(help="Columns per scale, with --bits.", rich_help_panel=_SIZE)]
PlanFile = Annotated[
    str | None, Option("--plan", metavar="FILE", help="Carry out this plan file.", rich_help_panel=_SIZE)
]
Pins = Annotated[
    list[str] | None,
    Option("--set", metavar="GLOB=BITS[/GROUP]", help="Pin tensors by hand. Repeatable.", rich_help_panel=_TENSORS),
]
Effort = Annotated[
    Literal["quick", "standard", "max"] | None,
    Option(
        help="quick uses no calibration; max is closer, and takes about three times as long.",
        show_default="standard",
        rich_help_panel=_QUALITY,
    ),
]
Calibration = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Text, JSON Lines, CSV, Parquet or a Hub data set. By default the model writes its own text.",
        rich_help_panel=_QUALITY,
    ),
]
Tokens = Annotated[
    int | None, Option(help="Calibration tokens: 32768, or more for many experts.", rich_help_panel=_QUALITY)
]
Seed = Annotated[
    int | None, Option(help="For sampled text and gradient probes.", show_default="0", rich_help_panel=_RUN)
]
WorkDir = Annotated[
    str | None, Option(metavar="FOLDER", help="Keep measurements here, to reuse for other sizes.", rich_help_panel=_RUN)
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Html = Annotated[str | None, Option(metavar="FILE", help="Also write a report for the browser to this new file.")]
MaxKl = Annotated[
    float | None, Option(help="The smallest size measured to have at most this KL.", rich_help_panel=_SIZE)
]
Output = Annotated[str, Option("--output", "-o", metavar="FOLDER", help="A new folder for the result.")]
Fit = Annotated[
    str | None, Option(metavar="SIZE", help="The weights and the KV cache fit in this memory.", rich_help_panel=_SIZE)
]
Context = Annotated[
    int | None, Option(help="Tokens of KV cache, with --fit.", show_default="8192", rich_help_panel=_SIZE)
]
Towers = Annotated[
    str | None, Option(metavar="BITS[/GROUP]", help="Quantize vision and audio towers too.", rich_help_panel=_TENSORS)
]
Policy = Annotated[str | None, Option(metavar="NAME", help="Floors by role: axquant.", rich_help_panel=_TENSORS)]
LowBits = Annotated[
    bool,
    Option(
        "--low-bits",
        help="Admit 2 and 3 bits for vLLM's formats, and 1 bit and ternary for JANG.",
        rich_help_panel=_TENSORS,
    ),
]
Hadamard = Annotated[
    int | None, Option(metavar="BLOCK", help="Rotate JANG weights in blocks of 512 to 4096.", rich_help_panel=_TENSORS)
]
CentreBiases = Annotated[
    bool,
    Option("--centre-biases", help="Shift selection biases so that they survive a cast.", rich_help_panel=_TENSORS),
]
DropMtp = Annotated[
    bool, Option("--drop-mtp", help="Leave out multi-token-prediction blocks.", rich_help_panel=_TENSORS)
]
MaxMemory = Annotated[str | None, Option(metavar="SIZE", help="Stay within this much memory.", rich_help_panel=_RUN)]
Device = Annotated[
    str | None,
    Option("--device", metavar="DEVICE", help="cpu, cuda or mps.", show_default="the fastest", rich_help_panel=_RUN),
]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Price and round on this Ray cluster, or on `local`.", rich_help_panel=_RUN),
]
Like = Annotated[
    str | None, Option(metavar="PRESET", help="As large as llama.cpp's preset, such as Q4_K_M.", rich_help_panel=_SIZE)
]
MetadataFrom = Annotated[
    str | None, Option(metavar="FILE", help="A float GGUF of this model, for other families.", rich_help_panel=_TENSORS)
]
