"""`--baseline`: have the format's own tool quantize the same model to the same size.

For GGUF that is `llama-quantize`, with an importance matrix that `llama-imatrix` measures on the job's calibration
text. For MLX it is mlx-lm's converter. Their files lie in the work folder until they are scored.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import torch

from bitwright.allocate.plan import Plan
from bitwright.errors import BitwrightError
from bitwright.evaluate.runtimes import python_with
from bitwright.formats.float_copy import write_float
from bitwright.formats.gguf.presets import nearest_preset
from bitwright.formats.gguf.runtime import find_program, without_llama_options
from bitwright.formats.gguf.write import FILE
from bitwright.formats.hf.float import write_plain
from bitwright.formats.options import Options
from bitwright.formats.targets import LLAMA_CPP, MLX_LM, MLX_VLM
from bitwright.pipeline import keys
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job
from bitwright.store.header import DTYPE_BITS
from bitwright.store.privacy import without_locations
from bitwright.store.side_files import copy_side_files
from bitwright.store.staging import check_space
from bitwright.store.tensors import TORCH_DTYPES

STAGE = "Making the baseline"

#: `llama-imatrix` reads its text in chunks of at most so many tokens, as it does by default.
_CHUNK = 512
#: The bits and the group sizes that mlx-lm's converter takes. Its default group comes first.
_MLX_SCHEMES = [(bits, group) for group in (64, 128, 32) for bits in (2, 3, 4, 5, 6, 8)]


class Made(NamedTuple):
    """What the other tool has written."""

    path: Path
    tool: str
    #: Its settings, in words that follow its name.
    setting: str


def check_baseline(job: Job, nbytes: int) -> None:
    """Refuse `--baseline` if its tool is missing, or the disk lacks room for a float copy and an output of `nbytes`."""
    if not job.settings.has_baseline:
        return
    source = job.source
    if job.target.name == "gguf":
        _program(job, "llama-quantize")
        if job.settings.calibrated and not source.inventory.readout:
            _program(job, "llama-imatrix")
    else:
        _python(job)
        if source.checkpoint.config.get("model_file"):
            raise BitwrightError(f"mlx-lm would run the code that the config of {source.name} names. Drop --baseline.")
    copy = 0 if _is_usable_as_it_is(job) else max(2 * source.inventory.parameters, source.artifact.nbytes)
    check_space({job.work: copy * (1 if job.target.name == "gguf" else 2) + 2 * nbytes}, ", or drop --baseline")


@contextmanager
def baseline_files(job: Job, calibration: Calibration | None, plan: Plan, preset: str | None) -> Iterator[Made]:
    """Yield the other tool's files, and remove them afterwards. What a ladder's rungs share stays until the job ends.

    A GGUF gets the `preset` that the output was sized by, or else the nearest one.
    """
    shared = job.work.absolute() / keys.baseline(job.source)
    folder = shared / "quantized"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        with job.reporter.stage(STAGE, 1):
            if job.target.name == "gguf":
                preset = preset or nearest_preset(job.source.inventory, plan.bytes)
                made = _by_llama_cpp(job, calibration, preset, shared, folder / FILE)
            else:
                made = _by_mlx(job, plan, shared, folder / "model")
        yield made
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _by_llama_cpp(job: Job, calibration: Calibration | None, preset: str, shared: Path, output: Path) -> Made:
    source = _float_model(job, shared)
    matrix = None
    if job.settings.imatrix:
        matrix = shared / "given-imatrix"
        matrix.write_bytes(job.settings.imatrix.data)
    elif calibration and not job.source.inventory.readout:  # llama-imatrix takes only models that generate.
        matrix = _importance_matrix(job, calibration, source, shared)
    options = ["--allow-requantize", *(["--imatrix", matrix] if matrix else [])]
    _run([_program(job, "llama-quantize"), *options, source, output, preset, torch.get_num_threads()])
    how = "the same importance matrix" if job.settings.imatrix else "an importance matrix from the same text"
    return Made(output, LLAMA_CPP, f"{preset}, with {how}" if matrix else f"{preset}, without an importance matrix")


def _importance_matrix(job: Job, calibration: Calibration, source: Path, shared: Path) -> Path:
    """Return the matrix that `llama-imatrix` measures on the calibration tokens, which it takes as text."""
    matrix = shared / f"imatrix-{calibration.windows.sha256[:20]}.gguf"
    if matrix.exists():
        return matrix
    windows = calibration.windows.calibration
    text = shared / "calibration.txt"
    text.write_text("".join(map(job.source.tokenizer.backend.decode, windows.tolist())), encoding="utf-8")
    chunk = job.source.inventory.longest(min(_CHUNK, windows.numel() // 4))
    draft = shared / "draft.gguf"
    options = ["-f", text, "-c", chunk, "-t", torch.get_num_threads(), "--no-ppl", "--no-escape", "--parse-special"]
    _run([_program(job, "llama-imatrix"), "-m", source, *options, "-o", draft])
    return draft.replace(matrix)


def _by_mlx(job: Job, plan: Plan, shared: Path, output: Path) -> Made:
    inventory = job.source.inventory
    matrices = [tensor for tensor in plan.tensors if inventory.weights[tensor.name].quantizable]
    bpw = 8 * sum(tensor.bytes for tensor in matrices) / sum(inventory.weights[t.name].parameters for t in matrices)
    grid_bits = 2 * DTYPE_BITS[inventory.dtype]
    # Among schemes of one size, the plan's commonest comes first.
    commonest = mode(tensor.scheme for tensor in matrices)
    schemes = sorted(_MLX_SCHEMES, key=lambda scheme: f"{scheme[0]}/{scheme[1]}" != commonest)
    bits, group = min(schemes, key=lambda scheme: abs(scheme[0] + grid_bits / scheme[1] - bpw))
    tool = _mlx_tool(job)
    dtype = str(TORCH_DTYPES[inventory.dtype]).removeprefix("torch.")
    options = ["--hf-path", _float_model(job, shared), "--mlx-path", output, "--dtype", dtype]
    options += ["-q", "--q-bits", str(bits), "--q-group-size", str(group)]
    _run([_python(job), "-P", "-m", tool.replace("-", "_"), "convert", *options], tool)
    return Made(output, tool, f"{bits} bits in groups of {group}")


def _is_usable_as_it_is(job: Job) -> bool:
    """Return whether the other tool reads the source's own files."""
    source = job.source
    if source.stream or source.checkpoint.adapter:
        return False
    if job.target.name == "gguf":
        return bool(source.artifact.gguf)
    return not source.artifact.gguf and "quantization_config" not in source.checkpoint.config


def _float_model(job: Job, shared: Path) -> Path:
    """Return the source in the form that the other tool reads, and write that if it is not there yet."""
    source = job.source
    if _is_usable_as_it_is(job):
        return source.local.local_path()
    is_gguf = job.target.name == "gguf"
    folder = shared / f"float-{job.target.name}"
    if not folder.exists():
        draft = shared / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        weights = source.untransformed_weights
        if is_gguf:
            given = job.target.options
            options = Options(llama_cpp=given.llama_cpp, metadata_from=given.metadata_from, drop_mtp=given.drop_mtp)
            target, _ = job.target.with_options(options).check_source(weights, lambda: source.tokenizer)
            write_float(target, weights, draft, lambda: source.tokenizer)
        else:
            write_plain(weights, draft, lambda _: None)
            copy_side_files(source.local.checkpoint, draft)
        draft.rename(folder)
    return folder / FILE if is_gguf else folder


def _program(job: Job, name: str) -> str:
    program = find_program(name, job.target.options.llama_cpp)
    if not program:
        raise BitwrightError(
            f"--baseline needs {name}, which was not found. Put llama.cpp's programs on PATH, or drop --baseline."
        )
    return program


def _mlx_tool(job: Job) -> str:
    return MLX_VLM if job.source.inventory.has_towers else MLX_LM


def _python(job: Job) -> str:
    tool = _mlx_tool(job)
    python = python_with(tool)
    if not python:
        raise BitwrightError(f"--baseline needs {tool}. Run `pip install {tool}`, or drop --baseline.")
    return python


def _run(command: Sequence[object], name: str | None = None) -> None:
    """Run a tool offline, and raise its own last complaint if it fails."""
    words = list(map(str, command))
    environment = without_llama_options(os.environ) | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
    )
    if done.returncode:
        lines = done.stdout.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
        complaints = [line for line in lines if "error" in line.lower() or "failed to quantize:" in line] or lines
        reason = without_locations(complaints[-1]).strip()[:200].rstrip(".")
        raise BitwrightError(f"{name or Path(words[0]).name} failed ({reason}).")
