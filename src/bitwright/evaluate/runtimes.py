"""Find the installed runtime of an artifact, and read its logits."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from threading import Timer
from typing import IO

import numpy as np
import torch
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.formats.artifact import Artifact
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.reading import on_disk
from bitwright.formats.jang.config import JANG_CONFIG

LLAMA_CPP, VLLM = "llama.cpp", "vLLM"

_SCRIPT = Path(__file__).with_name("stream_logits.py")
_LLAMA_PROGRAMS = "llama-perplexity", "llama-cli", "llama-server"
_LLAMA_LIBRARIES = "libllama.so", "libllama.dylib", "llama.dll"


class NotScoredError(BitwrightError):
    """The runtime is absent, failed, or ran out of time."""


@dataclass(frozen=True)
class Scorer:
    """A runtime, with one artifact's files."""

    name: str
    artifact: Artifact | GgufModel
    python: str = sys.executable
    library: str = ""

    @property
    def is_mlx_on_cpu(self) -> bool:
        on_gpu = sys.platform == "darwin" or any(_installed(f"mlx-cuda{suffix}") for suffix in ("", "-12", "-13"))
        return self.name not in (LLAMA_CPP, VLLM) and not on_gpu

    @property
    def is_quick(self) -> bool:
        """MLX has only slow kernels for a CPU. vLLM takes minutes to start, and wants the GPU to itself."""
        return self.name != VLLM and not self.is_mlx_on_cpu

    @contextmanager
    def logits(self, windows: Tensor, seconds: float | None = None) -> Iterator[Callable[[int], Tensor]]:
        """Gives a function that reads the rows of the next so many tokens."""
        with tempfile.TemporaryDirectory(prefix="bitwright-") as folder, tempfile.TemporaryFile() as log:
            np.save(ids := Path(folder, "ids.npy"), windows.cpu().numpy())
            command = [self.python, "-P", _SCRIPT, self.name, self._path(), ids, torch.get_num_threads(), self.library]
            environment = os.environ | {"HF_HUB_OFFLINE": "1"}
            with subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment
            ) as process:
                timer, start = Timer(seconds or 0, process.kill), time.monotonic()

                def read(count: int, dtype: str) -> Tensor:
                    assert process.stdout
                    if len(data := process.stdout.read(4 * count)) < 4 * count:
                        late = seconds and time.monotonic() - start >= seconds
                        raise NotScoredError(f"{self.name} {'is too slow here' if late else _failure(process, log)}.")
                    return torch.tensor(np.frombuffer(data, dtype))

                try:
                    if seconds:
                        timer.start()
                    size = int(read(1, "i4"))
                    yield lambda rows: read(rows * size, "f4").view(rows, size)
                finally:
                    timer.cancel()
                    process.kill()

    def _path(self) -> Path:
        if isinstance(self.artifact, GgufModel):
            return Path(on_disk(self.artifact).store.locate(min(self.artifact.parts))).absolute()
        return Path(self.artifact.on_disk().checkpoint.store.locate("")).absolute()


def find_scorer(artifact: Artifact | GgufModel, name: str, llama_cpp: str | None) -> Scorer:
    if isinstance(artifact, GgufModel):
        if library := _llama_library(llama_cpp):
            return Scorer(LLAMA_CPP, artifact, library=str(library))
        raise NotScoredError(
            f"{name} runs in llama.cpp, whose library was not found. Put a build with shared libraries on PATH, or "
            "name its checkout with --llama-cpp."
        )
    checkpoint, config = artifact.checkpoint, artifact.checkpoint.config
    if not checkpoint.shards or checkpoint.store.exists(JANG_CONFIG):
        raise NotScoredError(f"{name} is for none of llama.cpp, mlx-lm and vLLM. Compare it without --runtime.")
    if config.get("model_file"):
        raise NotScoredError(
            f"mlx-lm would run the code that the config of {name} names. Compare it without --runtime."
        )
    mlx = "mlx-vlm" if "vision_config" in config else "mlx-lm"
    wanted = [mlx] if "quantization" in config else [VLLM] if "quantization_config" in config else [VLLM, mlx]
    for runtime in wanted:
        if python := _python_with(runtime.lower()):
            return Scorer(runtime, artifact, python)
    raise NotScoredError(f"{name} runs in {wanted[0]}, which is not installed. Run `pip install {wanted[0].lower()}`.")


def _installed(package: str) -> bool:
    return any(True for _ in distributions(name=package))


def _python_with(package: str) -> str | None:
    """This one, or that of another environment whose programs are on PATH."""
    if _installed(package):
        return sys.executable
    program = shutil.which(package if package == "vllm" else f"{package.replace('-', '_')}.generate")
    return program and shutil.which("python", path=Path(program).resolve().parent)


def _llama_library(checkout: str | None) -> Path | None:
    folders = [Path(checkout).expanduser() / "build" / "bin"] if checkout else []
    for program in filter(None, map(shutil.which, _LLAMA_PROGRAMS)):
        folder = Path(program).resolve().parent
        folders += [folder, folder.with_name("lib"), folder.with_name("lib64")]
    return next((folder / name for folder in folders for name in _LLAMA_LIBRARIES if (folder / name).exists()), None)


def _failure(process: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    status, _ = process.wait(), log.seek(0)
    said = log.read().decode(errors="replace")
    causes = re.findall(r"error loading model.*|GGML_ASSERT.*|^[\w.]*(?:Error|Exception)\b.*", said, re.MULTILINE)
    cause = causes[-1] if causes else "".join(said.strip().splitlines()[-1:]) if status > 0 else f"signal {-status}"
    return f"fails on these files ({' '.join(cause.split())[:200].rstrip('.')})"
