"""The commands. Anything slow to import is imported inside them, so that help comes at once."""

import gc
import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import bitwright
from bitwright.backend.startup import while_torch_loads
from bitwright.cli import options
from bitwright.errors import BitwrightError

if TYPE_CHECKING:
    from bitwright.report.progress import TerminalReporter

app = typer.Typer(
    help=options.ROOT_HELP,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    """Run the command line. This is the `bitwright` program."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Its advice is about serving, which this is not.
    gc.set_threshold(700, 10, 100)  # A full collection visits all of torch, and every header of a large model.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Escape what the encoding lacks, as stderr does.
    app(prog_name="bitwright")


@contextmanager
def _running() -> Iterator["TerminalReporter"]:
    """Show progress, and turn an expected failure into one message and an exit code."""
    from bitwright.report.progress import LoggedNotices, TerminalReporter
    from bitwright.report.terminal import say

    reporter = TerminalReporter()
    notices = LoggedNotices(reporter)
    logging.getLogger("bitwright").addHandler(notices)
    try:
        with closing(reporter):
            yield reporter
    except BitwrightError as error:
        say(f"Error: {error}")
        raise typer.Exit(2) from error
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        say(f"Error: {error.strerror or error}{place}. Mend that and run the same command again; saved work is reused.")
        raise typer.Exit(2) from error
    except KeyboardInterrupt as error:
        say("Interrupted. Running the same command again reuses any work that was saved.")
        raise typer.Exit(130) from error
    finally:
        logging.getLogger("bitwright").removeHandler(notices)


def _given(**arguments: Any) -> dict[str, Any]:
    """Return the options that the user gave, as keywords for the command's function, whose defaults hold otherwise."""
    given = {name: value for name, value in arguments.items() if value is not None}
    return given | {name: given[name][0] for name in options.SINGLE if name in given}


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


@app.command(help=options.QUANTIZE_HELP, short_help="Quantize a model for a runtime, and check the result.")
@options.with_job_options
def quantize(
    model: options.Model,
    output: options.OptionalOutput = None,
    plan: options.PlanFile = None,
    name: options.Name = None,
    base_model: options.BaseModel = None,
    split: options.Split = None,
    imatrix: options.Imatrix = None,
    save_imatrix: options.SaveImatrix = False,
    baseline: options.Baseline = False,
    **job_options: Any,
) -> None:
    """Run `bitwright.quantize`. Exits with 1 if a check fails."""
    from bitwright.pipeline.arguments import check_arguments

    json = job_options.pop("json")
    given = _given(output=output, plan=plan, name=name, base_model=base_model, split=split, **job_options)
    given |= _given(imatrix=imatrix, save_imatrix=save_imatrix, baseline=baseline)
    with _running() as reporter:
        check_arguments(given)
        with while_torch_loads():
            from bitwright.report.quantized import show_quantized, summarize
        result = bitwright.quantize(model, **given, reporter=reporter)
    if json:
        _print_json(summarize(result))
    else:
        show_quantized(result)
    raise typer.Exit(0 if result.passed else 1)


@app.command()
@options.with_job_options
def plan(
    model: options.Model,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="A new file for the plan.")] = None,
    as_: Annotated[str | None, Option("--as", metavar="TOOL", help="Write another tool's plan: axquant.")] = None,
    **job_options: Any,
) -> None:
    """Decide each tensor's bits, as a file to read, edit and give to quantize --plan."""
    from bitwright.pipeline.arguments import check_arguments

    json = job_options.pop("json")
    given = _given(**job_options)
    with _running() as reporter:
        check_arguments(given)
        with while_torch_loads():
            from bitwright.report.plan import show_plan
        result = bitwright.plan(model, output, as_=as_, **given, reporter=reporter)
    if json:
        _print_json(result)
    else:
        show_plan(result)


@app.command()
def compare(
    source: Annotated[str, Argument(metavar="SOURCE", help="The original model.")],
    artifacts: Annotated[list[str], Argument(metavar="ARTIFACT...", help="Quantized models made from it.")],
    adapter: options.Adapter = None,
    text: options.Scored = None,
    windows: Annotated[int | None, Option(help="How many windows of the text.", show_default="up to 16")] = None,
    length: Annotated[int | None, Option(help="Tokens per window.", show_default="256")] = None,
    runtime: Annotated[bool, Option("--runtime", help="Score through llama.cpp, mlx-lm or vLLM.")] = False,
    answers: Annotated[bool, Option("--answers", help="Also compare greedy answers to a few questions.")] = False,
    tasks: Annotated[list[str] | None, Option(metavar="A,B", help="lm-eval tasks, by name or as YAML files.")] = None,
    images: options.Images = None,
    limit: Annotated[int | None, Option(help="The most questions of each task, and the most pictures.")] = None,
    work_dir: Annotated[str | None, Option(metavar="FOLDER", help="Keep the source's side here.")] = None,
    min_quality_retention: Annotated[float | None, Option(help="Fail if source ppl / artifact ppl is less.")] = None,
    max_size_ratio: Annotated[float | None, Option(help="Fail if size / uniform 4-bit size is more.")] = None,
    html: options.Html = None,
    max_memory: options.MaxMemory = None,
    device: options.Device = None,
    llama_cpp: options.LlamaCpp = None,
    json: options.Json = False,
) -> None:
    """Measure how far quantized models are from their source."""
    with while_torch_loads():
        from bitwright.report.comparison import show_comparison

    given = _given(
        adapter=adapter,
        text=text,
        windows=windows,
        length=length,
        runtime=runtime,
        answers=answers,
        tasks=tasks,
        images=images,
        limit=limit,
        work_dir=work_dir,
        min_quality_retention=min_quality_retention,
        max_size_ratio=max_size_ratio,
        html=html,
        max_memory=max_memory,
        device=device,
        llama_cpp=llama_cpp,
    )
    with _running() as reporter:
        result = bitwright.compare(source, artifacts, **given, reporter=reporter)
    if json:
        _print_json(result)
    else:
        show_comparison(result)
    raise typer.Exit(0 if result.passed else 1)


@app.command()
def audit(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, a Hub id[@revision], or the URL of a folder.")],
    evidence: Annotated[str | None, Option(metavar="FILE", help="Recorded runtime evidence, for a decision.")] = None,
    fix: Annotated[bool, Option("--fix", help="Write a copy whose selection biases survive a cast.")] = False,
    output: Annotated[str | None, Option("--output", "-o", metavar="FOLDER", help="A new folder, for --fix.")] = None,
    html: options.Html = None,
    json: options.Json = False,
) -> None:
    """Check any checkpoint without downloading it. Exits with 1 on an error-level finding."""
    from bitwright.report.audit import show_audit

    with _running() as reporter:
        result = bitwright.audit(model, evidence=evidence, fix=fix, output=output, html=html, reporter=reporter)
    if json:
        _print_json(result)
    else:
        show_audit(result)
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
    if json:
        _print_json(result)
    else:
        show_inspection(result)
    raise typer.Exit(0 if result.consistent else 1)


@app.command()
def convert(
    artifact: Annotated[str, Argument(metavar="ARTIFACT", help="A quantized model.")],
    to: Annotated[str, Option(metavar="FORMAT", help=f"{options.FORMATS}, or float.")],
    output: options.Output,
    pins: options.Pins = None,
    low_bits: options.LowBits = False,
    max_memory: options.MaxMemory = None,
    llama_cpp: options.LlamaCpp = None,
    json: options.Json = False,
) -> None:
    """Repack a quantized model in another format without rounding it again, or decode it to float."""
    with while_torch_loads():
        from bitwright.report.quantized import show_quantized, summarize
    from bitwright.report.terminal import show

    given = _given(pins=pins, low_bits=low_bits, max_memory=max_memory, llama_cpp=llama_cpp)
    with _running() as reporter:
        result = bitwright.convert(artifact, output, to=to, **given, reporter=reporter)
    if result.quantized:
        if json:
            _print_json(summarize(result.quantized))
        else:
            show_quantized(result.quantized)
        raise typer.Exit(0 if result.quantized.passed else 1)
    summary = {"passed": True, "output": str(result.output), "format": result.format, "bytes": result.bytes}
    if json:
        _print_json(summary)
    else:
        show(f"Wrote {result.output}, in float32.")


@app.command()
def publish(
    output: Annotated[str, Argument(metavar="OUT", help="An output or a ladder that passed its checks.")],
    repository: Annotated[str, Argument(metavar="OWNER/NAME", help="Its place on the Hugging Face Hub.")],
    public: Annotated[bool, Option("--public", help="Let anyone see it. It is otherwise private.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be uploaded.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Also replace files that came from elsewhere.")] = False,
    json: options.Json = False,
) -> None:
    """Upload an output or a ladder to the Hub, with its card completed."""
    from bitwright.report.terminal import show, show_table
    from bitwright.sizes import format_size

    with _running() as reporter:
        given = _given(public=public, dry_run=dry_run, overwrite=overwrite)
        result = bitwright.publish(output, repository, **given, reporter=reporter)
    if json:
        _print_json(result)
        return
    for each in result.repositories:
        if dry_run:
            show_table(("File", "Size", "To do"), [(f.path, format_size(f.bytes), f.action) for f in each.files])
        sent = format_size(sum(file.bytes for file in each.files if file.action != "keep"))
        verb = "Would upload" if dry_run else "Uploaded"
        show(f"{verb} {sent} to {each.url}, which {'anyone can see' if public else 'is private'}.")


@app.command()
def generate(
    artifact: Annotated[str, Argument(metavar="ARTIFACT", help="A model in any readable format.")],
    prompt: Annotated[str, Option(metavar="TEXT", help="What to ask.")],
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 128,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.0,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    seed: options.Seed = None,
    device: options.Device = None,
    llama_cpp: options.LlamaCpp = None,
    json: options.Json = False,
) -> None:
    """Ask a model in any readable format a question, without its runtime."""
    from bitwright.report.terminal import show, show_piece

    given = _given(
        max_tokens=max_tokens, temperature=temperature, raw=raw, seed=seed, device=device, llama_cpp=llama_cpp
    )
    with _running() as reporter:

        def show_text(piece: str) -> None:
            reporter.close()  # The line of progress would be drawn over the answer.
            show_piece(piece)

        result = bitwright.generate(artifact, prompt, **given, on_text=None if json else show_text, reporter=reporter)
    if json:
        _print_json(result)
    else:
        show()
