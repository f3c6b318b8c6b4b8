"""Find the installed llama.cpp and judge its age, and give the trial's tiny model a vocabulary that it loads."""

import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from string import ascii_letters
from typing import NamedTuple

from gguf import GGUFWriter

from bitwright.formats.base import Format, Runtime
from bitwright.formats.gguf.releases import is_too_old
from bitwright.formats.options import Options
from bitwright.model.weights.inventory import Inventory

_PROGRAMS = "llama-perplexity", "llama-cli", "llama-server"
_LIBRARIES = "libllama.so", "libllama.dylib", "llama.dll"
_VERSION_TIMEOUT_SECONDS = 120


class Build(NamedTuple):
    """One installation of llama.cpp."""

    #: The shared library, which runs models. A static build has none.
    library: Path | None
    #: One of its programs, which alone can tell the release.
    program: str | None


def find_build(checkout: str | None) -> Build | None:
    """Find llama.cpp in a checkout's build, or else on PATH. A build with a shared library is preferred."""
    builds = []
    if checkout:
        folder = Path(checkout).expanduser() / "build" / "bin"
        builds.append(Build(_library_in(folder), next(iter(_programs_in(folder)), None)))
    for program in _programs_in(None):
        folder = Path(program).resolve().parent
        builds.append(Build(_library_in(folder, folder.with_name("lib"), folder.with_name("lib64")), program))
    shared = [build for build in builds if build.library]
    static = [build for build in builds if build.program]
    return next(iter(shared or static), None)


def find_program(name: str, checkout: str | None) -> str | None:
    """Find one of llama.cpp's programs in a checkout's build, or else on PATH."""
    in_checkout = checkout and shutil.which(name, path=Path(checkout).expanduser() / "build" / "bin")
    return in_checkout or shutil.which(name)


def without_llama_options(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment without the options that llama.cpp takes from it, among them models to download."""
    return {key: value for key, value in environment.items() if not key.startswith("LLAMA_ARG_")}


def _programs_in(folder: Path | None) -> list[str]:
    """List llama.cpp's programs in a folder, or on PATH if none is given."""
    found = (shutil.which(name, path=folder) for name in _PROGRAMS)
    return [program for program in found if program]


def _library_in(*folders: Path) -> Path | None:
    files = (folder / name for folder in folders for name in _LIBRARIES)
    return next((file for file in files if file.exists()), None)


def installed(
    kind: Callable[[Inventory, Options], Format], checkout: str | None, *, needs_later_build: bool
) -> list[Runtime]:
    """Return llama.cpp as the one runtime for the trial, or no runtime if no build of it is found."""
    build = find_build(checkout)
    if not build:
        return []
    return [Runtime("llama.cpp", kind, partial(_is_old, build.program, needs_later_build), library=build.library)]


def _is_old(program: str | None, needs_later_build: bool) -> bool:
    return is_too_old(_version_text(program) if program else "", needs_later_build=needs_later_build)


def _version_text(program: str) -> str:
    """Return what a program prints for `--version`, or nothing if it hangs or does not start."""
    try:
        printed = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=without_llama_options(os.environ),
            timeout=_VERSION_TIMEOUT_SECONDS,
        )
    except (subprocess.TimeoutExpired, OSError):
        return ""
    return printed.stdout + printed.stderr


def add_letters(writer: GGUFWriter, size: int) -> None:
    """Write a vocabulary of `size` tokens in which each letter is one, so that a text of letters selects tokens."""
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", *ascii_letters]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"[{index}]" for index in range(len(tokens), size)])
    writer.add_add_space_prefix(False)
