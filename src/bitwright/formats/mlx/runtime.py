"""mlx-lm and mlx-vlm, each in a process of its own: importing them alters Transformers and the process's limits."""

import re
import sys
from functools import partial
from importlib.metadata import Distribution, distributions
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bitwright.formats.base import Format
from bitwright.formats.runtime import TOKENS, RejectedError, Runtime, UntriedError, run_program

MLX_LM = "mlx-lm"
MLX_VLM = "mlx-vlm"
RELEASES = {MLX_LM: "0.32.2", MLX_VLM: "0.8.6"}

_SCRIPT = Path(__file__).with_name("run_model.py")
#: What the script prints once its imports have worked. A failure before that says nothing about the files.
_LOADING = "loading"


def installed(loaders: tuple[str, ...], kind: type[Format], *, must_pass: bool = False) -> list[Runtime]:
    """Return a runtime for each of these loaders that is installed. `kind` is the format that writes for them."""
    runtimes = []
    for loader in loaders:
        if found := _distribution(loader):
            is_old = partial(_precedes, found.version, RELEASES[loader])
            runtimes.append(Runtime(f"{loader} {found.version}", kind, partial(_run, loader), is_old, must_pass))
    return runtimes


def installed_with(loader: str, model_type: str) -> bool:
    """Say whether a loader is installed and has a model of this type, or maps the type to another of its models."""
    found = _distribution(loader)
    if not found:
        return False
    package = Path(str(found.locate_file(loader.replace("-", "_"))))
    if model_type in (file.stem for file in package.glob("models/*")):
        return True
    return any(f'"{model_type}":' in file.read_text(encoding="utf-8") for file in package.glob("utils.py"))


def _distribution(loader: str) -> Distribution | None:
    return next(iter(distributions(name=loader)), None)


def _precedes(version: str, other: str) -> bool:
    """Say whether a version is earlier than another, going by the numbers in them."""
    return [*map(int, re.findall(r"\d+", version))] < [*map(int, re.findall(r"\d+", other))]


def _run(loader: str, folder: Path) -> tuple[Tensor, Tensor]:
    """Run a folder's model on random tokens, and return them with the logits of all but the last.

    A failure is a `RejectedError` if the files are to blame, and otherwise an `UntriedError`.
    """
    ids = torch.randint(3, 64, (TOKENS,), generator=torch.Generator().manual_seed(0))
    np.save(folder / "ids.npy", ids.numpy())
    done = run_program([sys.executable, "-P", _SCRIPT, loader.replace("-", "_"), folder])
    if not done.returncode:
        return ids, torch.from_numpy(np.load(folder / "logits.npy"))[:-1]
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*(?:\n.+)?", done.stderr, re.MULTILINE)
    if not errors:
        raise UntriedError(f"it ended with status {done.returncode}")
    reason = " ".join(errors[-1].split())[:200].rstrip(".,")
    if re.search(r"Model type \S+ not supported", reason):
        raise UntriedError("it lacks this type of model")
    if _LOADING not in done.stdout or re.match(r"(Import|ModuleNotFound|Memory|Runtime)Error", reason):
        raise UntriedError(reason)
    raise RejectedError(reason)
