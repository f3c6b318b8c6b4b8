"""Find mlx-lm and mlx-vlm without importing them, which would alter Transformers and the process's limits."""

import re
from functools import partial
from importlib.metadata import Distribution, distributions
from pathlib import Path

from bitwright.formats.base import Format, Runtime
from bitwright.formats.targets import MLX_LM, MLX_VLM

RELEASES = {MLX_LM: "0.32.2", MLX_VLM: "0.8.6"}


def installed(loaders: tuple[str, ...], kind: type[Format], *, must_pass: bool = False) -> list[Runtime]:
    """Return a runtime for each of these loaders that is installed. `kind` is the format that writes for them."""
    runtimes = []
    for loader in loaders:
        if found := _distribution(loader):
            is_old = partial(_precedes, found.version, RELEASES[loader])
            runtimes.append(Runtime(loader, kind, is_old, version=found.version, must_pass=must_pass))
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
