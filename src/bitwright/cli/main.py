"""The commands. Anything slow to import is imported inside them, so that help comes at once."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer import Argument, Option

import bitwright
from bitwright.cli import options
from bitwright.errors import BitwrightError

app = typer.Typer(
    help="Quantize a language model to a size budget, and measure what was lost.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    app(prog_name="bitwright")


@contextmanager
def _running() -> Iterator["bitwright.Reporter"]:
    """Show progress, and turn an expected failure into one message and an exit code."""
    from bitwright.report.terminal import TerminalReporter, say

    try:
        yield TerminalReporter()
    except BitwrightError as error:
        say(f"Error: {error}")
        raise typer.Exit(2) from error
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        say(f"Error: {error.strerror or error}{place}. Mend that and run the same command again; saved work is reused.")
        raise typer.Exit(2) from error
    except KeyboardInterrupt as error:
        say("Interrupted. The same command continues from the saved work.")
        raise typer.Exit(130) from error


def _print_json(value: Any) -> None:
    from bitwright.textfiles import json_text

    sys.stdout.write(json_text(value))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bitwright {bitwright.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def quantize(
    model: options.Model,
    output: Annotated[str, Option("--output", "-o", metavar="FOLDER", help="A new folder for the result.")],
    to: options.To = None,
    bpw: options.Bpw = None,
    size: options.Size = None,
    bits: options.Bits = None,
    group_size: options.GroupSize = None,
    plan: options.PlanFile = None,
    pins: options.Pins = None,
    effort: options.Effort = None,
    calibration: options.Calibration = None,
    tokens: options.Tokens = None,
    seed: options.Seed = None,
    work_dir: options.WorkDir = None,
    json: options.Json = False,
) -> None:
    """Measure a model, quantize it to a size, and compare the result with it."""
    from bitwright.report.quantized import show_quantized, summarize

    with _running() as reporter:
        result = bitwright.quantize(
            model,
            output,
            to=to,
            bpw=bpw,
            size=size,
            bits=bits,
            group_size=group_size,
            plan=plan,
            pins=pins or (),
            effort=effort,
            calibration=calibration,
            tokens=tokens,
            seed=seed,
            work_dir=work_dir,
            reporter=reporter,
        )
    _print_json(summarize(result)) if json else show_quantized(result)


@app.command()
def plan(
    model: options.Model,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="A new file for the plan.")] = None,
    to: options.To = None,
    bpw: options.Bpw = None,
    size: options.Size = None,
    bits: options.Bits = None,
    group_size: options.GroupSize = None,
    pins: options.Pins = None,
    effort: options.Effort = None,
    calibration: options.Calibration = None,
    tokens: options.Tokens = None,
    seed: options.Seed = None,
    work_dir: options.WorkDir = None,
    json: options.Json = False,
) -> None:
    """Decide each tensor's bits, as a file to read, edit and give to quantize --plan."""
    from bitwright.report.plan import show_plan

    with _running() as reporter:
        result = bitwright.plan(
            model,
            output,
            to=to or "mlx",
            bpw=bpw,
            size=size,
            bits=bits,
            group_size=group_size,
            pins=pins or (),
            effort=effort or "standard",
            calibration=calibration,
            tokens=tokens,
            seed=seed or 0,
            work_dir=work_dir,
            reporter=reporter,
        )
    _print_json(result) if json else show_plan(result)


@app.command()
def compare(
    source: Annotated[str, Argument(metavar="SOURCE", help="The original model.")],
    artifacts: Annotated[list[str], Argument(metavar="ARTIFACT...", help="Quantized models made from it.")],
    text: Annotated[str | None, Option(metavar="FILE", help="Text to score on.", show_default="built in")] = None,
    windows: Annotated[int | None, Option(help="How many windows of the text.", show_default="up to 16")] = None,
    length: Annotated[int | None, Option(help="Tokens per window.", show_default="256")] = None,
    json: options.Json = False,
) -> None:
    """Measure how far quantized models are from their source."""
    from bitwright.report.comparison import show_comparison

    with _running() as reporter:
        result = bitwright.compare(source, artifacts, text=text, windows=windows, length=length, reporter=reporter)
    _print_json(result) if json else show_comparison(result)


@app.command()
def audit(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, a Hub id[@revision], or the URL of a folder.")],
    evidence: Annotated[str | None, Option(metavar="FILE", help="Recorded runtime evidence, for a decision.")] = None,
    fix: Annotated[bool, Option("--fix", help="Write a copy whose selection biases survive a cast.")] = False,
    output: Annotated[str | None, Option("--output", "-o", metavar="FOLDER", help="A new folder, for --fix.")] = None,
    json: options.Json = False,
) -> None:
    """Check any checkpoint without downloading it. Exits with 1 on an error-level finding."""
    from bitwright.report.audit import show_audit

    with _running() as reporter:
        result = bitwright.audit(model, evidence=evidence, fix=fix, output=output, reporter=reporter)
    _print_json(result) if json else show_audit(result)
    raise typer.Exit(0 if result.passed else 1)


@app.command()
def inspect(
    path: Annotated[str, Argument(metavar="PATH", help="A checkpoint, or a quantizer's plan, config or manifest.")],
    json: options.Json = False,
) -> None:
    """Show bits and bytes by role. Exits with 1 if stated totals or the format's rules do not hold."""
    from bitwright.report.inspection import show_inspection

    with _running():
        result = bitwright.inspect(path)
    _print_json(result) if json else show_inspection(result)
    raise typer.Exit(0 if result.consistent else 1)
