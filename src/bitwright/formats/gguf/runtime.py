"""llama.cpp, whose llama-perplexity can save its log-probabilities."""

import random
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from string import ascii_letters

import numpy as np
import torch
from gguf import GGUFWriter
from torch import Tensor

from bitwright.formats.base import Format
from bitwright.formats.gguf.container import read_gguf
from bitwright.formats.gguf.positions import run_settings
from bitwright.formats.gguf.releases import is_too_old
from bitwright.formats.options import Options
from bitwright.formats.runtime import TOKENS, RejectedError, Runtime, UntriedError, run_program
from bitwright.model.weights.inventory import Inventory
from bitwright.store.files import LocalStore

_HEADER_BYTES = 20


def installed(kind: Callable[[Inventory, Options], Format], file: str, *, needs_later_build: bool) -> list[Runtime]:
    if not (program := shutil.which("llama-perplexity")):
        return []
    return [Runtime("llama.cpp", kind, partial(run_twin, program, file), partial(_is_old, program, needs_later_build))]


def add_letters(writer: GGUFWriter, size: int) -> None:
    """A vocabulary in which each letter is a token."""
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", *ascii_letters]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"[{index}]" for index in range(len(tokens), size)])
    writer.add_add_space_prefix(False)


def _is_old(program: str, needs_later_build: bool) -> bool:
    printed = run_program([program, "--version"])
    return is_too_old(printed.stdout + printed.stderr, needs_later_build=needs_later_build)


def run_twin(program: str, file: str, folder: Path) -> tuple[Tensor, Tensor]:
    saved, text = folder / "logits", "".join(random.Random(0).choices(ascii_letters, k=3 * TOKENS))
    options = {"-m": folder / file, "-p": text, "-c": TOKENS, "-b": TOKENS, "--chunks": 1, "-t": 1, "-dev": "none"}
    options |= {"-ctk": "f32", "-ctv": "f32", "-fa": "off", "--kl-divergence-base": saved}
    # So short a context selects LongRoPE's short factors without a flag.
    flags = run_settings(read_gguf(LocalStore(folder), file)).yarn_flags
    done = run_program([program, "--no-warmup", *flags, *(word for option in options.items() for word in option)])
    if done.returncode or not saved.exists():
        # It may exit before its log is written, which llama-bench never does. Both are built with llama.cpp's tools.
        one_token = "-p", 1, "-n", 0, "-r", 1, "-t", 1, "-ngl", 0
        bench = run_program([Path(program).with_name("llama-bench"), "-v", "-m", folder / file, *one_token])
        if failure := re.search(r"error loading model: (.*)|GGML_ASSERT.*", bench.stderr):
            reason = " ".join((failure[1] or failure[0]).split())
            raise (UntriedError if "unknown model architecture" in reason else RejectedError)(reason)
        raise UntriedError(f"llama-perplexity ended with status {done.returncode}")
    data = saved.read_bytes()
    vocabulary, ids = int(np.frombuffer(data, "<i4", 1, 12)[0]), np.frombuffer(data, "<i4", TOKENS, _HEADER_BYTES)
    # It scores the second half. A row is a float32 step and minimum, and then 16 bits for each token.
    rows = np.frombuffer(data, "<u2", offset=_HEADER_BYTES + ids.nbytes).reshape(TOKENS // 2 - 1, -1)
    step, lowest = np.hsplit(rows[:, :4].copy().view("<f4"), 2)
    ids = np.concatenate([[1], ids[1:]])  # it starts each window with BOS
    return torch.tensor(ids), torch.tensor(rows[:, 4 : 4 + vocabulary] * step + lowest)
