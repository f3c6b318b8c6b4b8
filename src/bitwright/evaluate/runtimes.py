"""Find the installed runtime of an artifact, and read its logits."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path
from threading import Event, Timer

import numpy as np
import torch
from torch import Tensor

from bitwright.evaluate.diagnosis import NotScoredError, TooSlowError, diagnose
from bitwright.evaluate.stream_logits import EXAMPLES_FILE, Asked, ScoringSettings
from bitwright.formats.gguf.positions import RunSettings, run_settings
from bitwright.formats.gguf.runtime import find_build
from bitwright.formats.jang.schema import JANG_CONFIG
from bitwright.formats.read.model import Artifact
from bitwright.store.readout import Task

LLAMA_CPP = "llama.cpp"
VLLM = "vLLM"
LIBRARY_REMEDY = "Put a build with shared libraries on PATH, or name its checkout with --llama-cpp"

_SCRIPT = Path(__file__).with_name("stream_logits.py")
_SECONDS_TO_START = 120  # A GPU's kernels may have to be compiled.
_SLOW_DISK_BYTES_PER_SECOND = 20e6


@dataclass(frozen=True)
class Scorer:
    """A runtime, with one artifact's files."""

    name: str
    artifact: Artifact
    #: The interpreter of the environment in which the runtime is installed.
    python: str = sys.executable
    #: The path of llama.cpp's shared library.
    library: str = ""
    #: The precision that the runtime is to keep its KV cache in.
    cache_bits: int = 16
    cache_group: int = 0
    #: Whether llama.cpp is to round as little as it can: on one thread of the CPU, with a float32 cache and without
    #: flash attention.
    exact: bool = False
    #: This tells whether the installed release predates the one that the files need.
    is_old: Callable[[], bool] = lambda: False
    #: What the source is for, which another tool's file may not say.
    task: Task = Task.GENERATION
    #: Whether the runtime is known to differ slightly from Transformers on this model, whatever the files say.
    has_mismatch: bool = False

    @cached_property
    def needs(self) -> RunSettings:
        """What the runtime must be told, or kept within, for this model."""
        return run_settings(self.artifact.gguf) if self.artifact.gguf else RunSettings()

    @property
    def is_mlx_on_cpu(self) -> bool:
        """Whether this is mlx-lm or mlx-vlm on a machine where MLX has no GPU."""
        on_gpu = sys.platform == "darwin" or any(_installed(f"mlx-cuda{suffix}") for suffix in ("", "-12", "-13"))
        return self.name not in (LLAMA_CPP, VLLM) and not on_gpu

    @property
    def is_quick(self) -> bool:
        """Whether the runtime is quick enough to be run without being asked for.

        MLX has only slow kernels for a CPU. vLLM takes minutes to start, and wants the GPU to itself.
        """
        return self.name != VLLM and not self.is_mlx_on_cpu

    @contextmanager
    def logits(
        self, windows: Tensor | list[tuple[str, ...]], seconds: float | None = None
    ) -> Iterator[Callable[[int], Tensor]]:
        """Run the windows, and yield a function that reads the logits of the next so many tokens.

        Given the texts of examples in place of windows, the function reads a vector or the logits of each example.
        The runtime is stopped after `seconds`, which are counted from when it has loaded the model.
        """
        with tempfile.TemporaryDirectory(prefix="bitwright-") as folder, tempfile.TemporaryFile() as log:
            if isinstance(windows, Tensor):
                ids = Path(folder, "ids.npy")
                np.save(ids, windows.cpu().numpy())
            else:
                ids = Path(folder, EXAMPLES_FILE)
                ids.write_text(json.dumps(windows), encoding="utf-8")
            with subprocess.Popen(
                self._command(ids), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=_offline()
            ) as process:
                late = Event()

                def read(count: int, dtype: str) -> Tensor:
                    assert process.stdout
                    data = process.stdout.read(4 * count)
                    if len(data) == 4 * count:
                        return torch.tensor(np.frombuffer(data, dtype))
                    if late.is_set():
                        raise TooSlowError(f"{self.name} is too slow here.")
                    status = process.wait()
                    log.seek(0)
                    raise diagnose(self.name, status, log.read().decode(errors="replace"), is_old=self.is_old())

                try:
                    with _deadline(process, seconds and self._seconds_to_load, late):
                        read(1, "i4")  # The runtime sends a zero once it has loaded the model.
                    with _deadline(process, seconds, late):
                        vocabulary = int(read(1, "i4"))
                        yield lambda rows: read(rows * vocabulary, "f4").view(rows, vocabulary)
                finally:
                    process.kill()

    def generate(self, prompts: list[list[int]], stops: list[int], limit: int) -> tuple[list[list[int]], float | None]:
        """Return each prompt's greedy answer of at most `limit` tokens, and the tokens per second."""
        with tempfile.TemporaryDirectory(prefix="bitwright-") as folder:
            asked = Path(folder, "asked.json")
            asked.write_text(json.dumps(Asked(prompts, stops, limit)), encoding="utf-8")
            done = subprocess.run(self._command(asked), stdin=subprocess.DEVNULL, capture_output=True, env=_offline())
        if done.returncode:
            raise diagnose(self.name, done.returncode, done.stderr.decode(errors="replace"), is_old=self.is_old())
        answers, speed = json.loads(done.stdout)
        return answers, speed

    @property
    def _seconds_to_load(self) -> float:
        return _SECONDS_TO_START + self.artifact.nbytes / _SLOW_DISK_BYTES_PER_SECOND

    def _command(self, ids: Path) -> list[str]:
        settings = ScoringSettings(
            threads=1 if self.exact else torch.get_num_threads(),
            library=self.library,
            short_context=self.needs.short_context,
            yarn_betas=self.needs.yarn_betas,
            cache_bits=self.cache_bits,
            cache_group=self.cache_group,
            exact=self.exact,
            embeds=self.task is Task.EMBEDDING,
        )
        arguments = [self.name, self.artifact.local_path(), ids, json.dumps(settings._asdict())]
        return [self.python, "-P", str(_SCRIPT), *map(str, arguments)]


def _offline() -> dict[str, str]:
    return os.environ | {"HF_HUB_OFFLINE": "1"}


@contextmanager
def _deadline(process: subprocess.Popen[bytes], seconds: float | None, late: Event) -> Iterator[None]:
    """Set `late` and kill the process if the block takes longer than `seconds`."""

    def stop() -> None:
        late.set()
        process.kill()

    timer = Timer(seconds or 0, stop)
    if seconds:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def find_scorer(artifact: Artifact, name: str, llama_cpp: str | None, task: Task = Task.GENERATION) -> Scorer:
    """Return the installed runtime that an artifact is for, or raise a `NotScoredError` that says why there is none."""
    if artifact.gguf:
        library = _llama_library(llama_cpp)
        if library:
            return Scorer(LLAMA_CPP, artifact, library=str(library), task=task)
        raise NotScoredError(f"{name} runs in llama.cpp, whose library was not found. {LIBRARY_REMEDY}.")
    checkpoint = artifact.checkpoint
    config = checkpoint.config
    if not checkpoint.shards or checkpoint.store.exists(JANG_CONFIG):
        raise NotScoredError(f"{name} is for none of llama.cpp, mlx-lm and vLLM. Compare it without --runtime.")
    if config.get("model_file"):
        raise NotScoredError(
            f"mlx-lm would run the code that the config of {name} names. Compare it without --runtime."
        )
    mlx = "mlx-vlm" if "vision_config" in config else "mlx-lm"
    if "quantization" in config and task is not Task.GENERATION:
        raise NotScoredError(f"{name} is for MLX, and mlx-lm only generates text. Compare it without --runtime.")
    if "quantization" in config:
        wanted = [mlx]
    elif "quantization_config" in config or task is not Task.GENERATION:
        wanted = [VLLM]
    else:  # Either one runs a model in float.
        wanted = [VLLM, mlx]
    for runtime in wanted:
        python = python_with(runtime.lower())
        if python:
            return Scorer(runtime, artifact, python, task=task)
    raise NotScoredError(f"{name} runs in {wanted[0]}, which is not installed. Run `pip install {wanted[0].lower()}`.")


def _installed(package: str) -> bool:
    return any(True for _ in distributions(name=package))


def python_with(package: str) -> str | None:
    """Return an interpreter that has a package: this one, or that of an environment whose programs are on PATH."""
    if _installed(package):
        return sys.executable
    program = shutil.which(package if package == "vllm" else f"{package.replace('-', '_')}.generate")
    return program and shutil.which("python", path=Path(program).resolve().parent)


def _llama_library(checkout: str | None) -> Path | None:
    """Find llama.cpp's shared library in a checkout's build, or beside its programs on PATH."""
    build = find_build(checkout)
    return build.library if build else None
