"""Find every mistake in the arguments of `quantize` and `plan` that shows without the model.

This module needs no torch, so the command line reports them all at once, and without a wait.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from bitwright.allocate.plan import Effort
from bitwright.calibrate import MIN_TOKENS
from bitwright.codecs.scheme import parse_scheme
from bitwright.errors import BitwrightError, refuse_all
from bitwright.formats.gguf.preset_names import check_preset, is_preset
from bitwright.formats.labels import Labels
from bitwright.formats.options import Cache, Hardware, Refit
from bitwright.formats.targets import DEFAULT_FORMAT, Target, equivalent_of, find_target, mismatched_options
from bitwright.sizes import as_bytes

REFIT_NEEDS_MAX = "--refit is a part of distillation, which only max effort has. Add --effort max."
POLICIES = ("axquant",)
#: Each of these arguments is one way to give the output's size.
SIZES = ("bpw", "size", "bits", "fit", "like", "max_kl")
#: The arguments that qualify a size.
CONSTRAINTS = ("group_size", "context", "host_memory", "pins", "towers", "policy", "ignore_speed")

_BYTE_COUNTS = ("size", "fit", "host_memory", "split", "max_memory", "max_disk")
#: A bare number below this is taken to lack its unit.
_LEAST_BYTES = 1000
#: For each argument with a few values: what a value is called, and the values.
_CHOICES = {
    "effort": ("an effort", get_args(Effort)),
    "precision": ("a precision", ("auto", "float32", "bfloat16")),
    "hardware": ("a value of --hardware", get_args(Hardware)),
    "kv_cache": ("a value of --kv-cache", get_args(Cache)),
    "refit": ("a value of --refit", get_args(Refit)),
    "policy": ("a policy", POLICIES),
}

Arguments = Mapping[str, Any]


def check_arguments(arguments: Arguments) -> None:
    """Raise one error that lists every mistake. The arguments have the names of `quantize`'s, and any may be absent."""
    given = {name: value for name, value in arguments.items() if is_given(value)}
    refuse_all(
        [*_with_target(given), *_with_size(given), *_with_values(given), *with_imatrix(given), *_with_output(given)]
    )


def is_given(value: object) -> bool:
    """Return whether an argument has another value than those that stand for its absence."""
    is_empty = isinstance(value, list | tuple) and not value
    return value is not None and value is not False and not is_empty


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _values(value: Any) -> list[Any]:
    """Return the values of an argument that may be repeated."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _error_of(check: Callable[..., object], *arguments: Any, **keywords: Any) -> Iterator[str]:
    """Yield the message with which a check refuses, if it does."""
    try:
        check(*arguments, **keywords)
    except BitwrightError as error:
        yield str(error)


def _with_target(given: Arguments) -> Iterator[str]:
    if "to" not in given and "plan" in given:  # The plan names the format, and is read later.
        return
    try:
        target = find_target(given["to"]) if "to" in given else Target(DEFAULT_FORMAT)
    except BitwrightError as error:
        yield str(error)
        return
    yield from mismatched_options(target, given)


def _with_size(given: Arguments) -> Iterator[str]:
    if "plan" in given:
        if given.keys() & {*SIZES, *CONSTRAINTS}:
            yield "--plan already fixes every scheme. Drop the other size options and --set, or edit it."
        return
    ways = given.keys() & set(SIZES)
    if len(ways) > 1 and ways != {"like", "bpw"}:
        yield (
            "Give the size in exactly one way: --bpw 4.5, --size 700MB, --bits 4, --fit 24GB, --like Q4_K_M, "
            "--max-kl 0.05 or --plan FILE."
        )
    if "group_size" in given and "bits" not in given:
        yield "--group-size goes with --bits. Under a budget, pin groups with --set GLOB=BITS/GROUP."
    if "context" in given and ("fit" not in given or given["context"] < 1):
        yield "--context is a number of tokens, and goes with --fit. Write --fit 24GB --context 32768."
    if "host_memory" in given and "fit" not in given:
        yield "--host-memory goes with --fit, which is then the GPU's memory. Write --fit 24GB --host-memory 64GB."
    for bpw in _values(given.get("bpw")):
        if not 0 < bpw < math.inf:
            yield f"--bpw {bpw} is not a size. Give bits per weight, such as 4.5."
    if not 0 < given.get("max_kl", 1) < math.inf:
        yield f"--max-kl {given['max_kl']} cannot be met. Give a KL above zero, such as 0.05."
    for preset in _values(given.get("like")):
        yield from _with_name("--like", str(preset), check_preset)
    if "bits" in given:
        yield from _with_name("--bits", str(given["bits"]), parse_scheme)


def _with_name(flag: str, name: str, parse: Callable[[str], object]) -> Iterator[str]:
    """Yield the error for an unknown preset or scheme, which points to the right option if the name is familiar."""
    for error in _error_of(parse, name):
        if is_preset(name):
            yield f"{name} is one of llama.cpp's presets, and not one type. Use --like {check_preset(name)}."
        elif equivalent := equivalent_of(name):
            yield f"{flag} does not take {name}. {equivalent}."
        else:
            yield error


def _with_values(given: Arguments) -> Iterator[str]:
    for name in _BYTE_COUNTS:
        value = given.get(name)
        yield from _error_of(as_bytes, value)
        if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?", value.strip()) and 0 < float(value) < _LEAST_BYTES:
            yield f"{_flag(name)} {value} would be that many bytes. Add the unit, as in {_flag(name)} {value}GB."
    for name, (title, choices) in _CHOICES.items():
        for value in _values(given.get(name)):
            if value not in choices:
                yield f"{value!r} is not {title}. Use one of: {', '.join(choices)}."
    if not 0 <= given.get("seed", 0) < 2**63:
        yield f"--seed {given['seed']} is out of range. Use a whole number from 0 to 2^63 − 1."
    if given.get("tokens", MIN_TOKENS) < MIN_TOKENS:
        yield f"--tokens {given['tokens']} is too few. Ask for at least {MIN_TOKENS}; 32768 is usual."
    if given.get("tensor_parallel", 1) < 1:
        yield "--tensor-parallel is a count of GPUs. Give 1 or more."
    effort = given.get("effort", "max" if "plan" in given else "standard")
    if "refit" in given and effort != "max":
        yield REFIT_NEEDS_MAX
    if "baseline" in given and given.keys() & {"max_memory", "max_disk"}:
        yield "The tools of --baseline keep to no limit of memory or disk. Drop it, or --max-memory and --max-disk."
    yield from _error_of(Labels, name=given.get("name"))
    yield from _error_of(Labels, base_model=given.get("base_model"))


def with_imatrix(arguments: Arguments) -> Iterator[str]:
    """Yield the errors for what cannot go with `--imatrix` or `--save-imatrix`."""
    given = {name for name, value in arguments.items() if is_given(value)}
    effort = arguments.get("effort")
    if "imatrix" in given:
        if given & {"calibration", "tokens", "save_imatrix"} or effort not in (None, "quick"):
            yield "--imatrix takes the place of measuring on text, which loses less. Drop it, or the options for that."
        if given & {"rotate", "hadamard"}:
            yield "An importance matrix says nothing of a rotated matrix. Drop --imatrix, or --rotate and --hadamard."
    elif "save_imatrix" in given:
        if effort == "quick":
            yield "--save-imatrix writes what was measured on text, and quick effort has none. Use --effort standard."
        if "rotate" in given:
            yield "Under --rotate, the matrix of --save-imatrix would not fit the source's weights. Drop one of them."


def _with_output(given: Arguments) -> Iterator[str]:
    """Yield the error for an output that is named like a file. An existing folder of that name is meant as one."""
    path = Path(given.get("output", "")).expanduser()
    if path.suffix.lower() == ".gguf" and not os.path.isdir(path):  # noqa: PTH112 - it survives an over-long name
        yield (
            f"-o names a folder, which holds the GGUF file beside its card. For {path.with_suffix('') / path.name}, "
            f"write -o {path.with_suffix('')} --name {path.stem}."
        )
