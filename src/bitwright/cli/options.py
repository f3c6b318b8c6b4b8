"""Arguments and options that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

_SIZE, _QUALITY, _RUN = "Size (give one)", "Quality", "Running"

Model = Annotated[str, Argument(metavar="MODEL", help="A folder, or a Hub id with an optional @revision.")]
To = Annotated[str | None, Option(metavar="FORMAT", help="The runtime's format: mlx.", show_default="mlx")]
Bpw = Annotated[float | None, Option(help="At most this many bits per weight, all in.", rich_help_panel=_SIZE)]
Size = Annotated[
    str | None, Option("--size", metavar="SIZE", help="At most this large, such as 700MB.", rich_help_panel=_SIZE)
]
Bits = Annotated[int | None, Option(help="The same width for every matrix.", rich_help_panel=_SIZE)]
GroupSize = Annotated[int | None, Option(help="Columns per scale, with --bits.", rich_help_panel=_SIZE)]
PlanFile = Annotated[
    str | None, Option("--plan", metavar="FILE", help="Carry out this plan file.", rich_help_panel=_SIZE)
]
Pins = Annotated[
    list[str] | None,
    Option("--set", metavar="GLOB=BITS[/GROUP]", help="Pin tensors by hand. Repeatable.", rich_help_panel=_QUALITY),
]
Effort = Annotated[
    Literal["quick", "standard", "max"] | None,
    Option(help="quick uses no calibration; max rounds longer.", show_default="standard", rich_help_panel=_QUALITY),
]
Calibration = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Text, JSON Lines or a Hub data set. By default the model writes its own text.",
        rich_help_panel=_QUALITY,
    ),
]
Tokens = Annotated[
    int | None, Option(help="Calibration tokens: 32768, or more for many experts.", rich_help_panel=_QUALITY)
]
Seed = Annotated[int | None, Option(help="For sampled text and labels.", show_default="0", rich_help_panel=_RUN)]
WorkDir = Annotated[
    str | None, Option(metavar="FOLDER", help="Keep measurements here, to reuse for other sizes.", rich_help_panel=_RUN)
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
