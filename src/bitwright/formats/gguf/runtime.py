"""Run a tiny model in the installed llama.cpp for the trial, with llama-perplexity, which saves log-probabilities."""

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

#: The saved file starts with an 8-byte magic, and then the context, the vocabulary and the chunks as int32.
_HEADER_BYTES = 20
_VOCABULARY_OFFSET = 12
_BOS = 1


def installed(kind: Callable[[Inventory, Options], Format], file: str, *, needs_later_build: bool) -> list[Runtime]:
    """Return llama.cpp as the one runtime for the trial, or no runtime if llama-perplexity is not on PATH."""
    program = shutil.which("llama-perplexity")
    if not program:
        return []
    return [Runtime("llama.cpp", kind, partial(run_twin, program, file), partial(_is_old, program, needs_later_build))]


def add_letters(writer: GGUFWriter, size: int) -> None:
    """Write a vocabulary of `size` tokens in which each letter is one, so that a text of letters selects tokens."""
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", *ascii_letters]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"[{index}]" for index in range(len(tokens), size)])
    writer.add_add_space_prefix(False)


def _is_old(program: str, needs_later_build: bool) -> bool:
    printed = run_program([program, "--version"])
    return is_too_old(printed.stdout + printed.stderr, needs_later_build=needs_later_build)


def run_twin(program: str, file: str, folder: Path) -> tuple[Tensor, Tensor]:
    """Run a tiny model on seeded random letters, with one thread and a float32 cache.

    Return the token ids, of [TOKENS], and the log-probabilities in the second half, of [TOKENS / 2 − 1, vocabulary].
    """
    saved = folder / "logits"
    text = "".join(random.Random(0).choices(ascii_letters, k=3 * TOKENS))
    options = {"-m": folder / file, "-p": text, "-c": TOKENS, "-b": TOKENS, "--chunks": 1, "-t": 1, "-dev": "none"}
    options |= {"-ctk": "f32", "-ctv": "f32", "-fa": "off", "--kl-divergence-base": saved}
    # So short a context selects LongRoPE's short factors without a flag.
    flags = run_settings(read_gguf(LocalStore(folder), file)).yarn_flags
    done = run_program([program, "--no-warmup", *flags, *(word for option in options.items() for word in option)])
    if done.returncode or not saved.exists():
        raise _failure(program, folder / file, done.returncode)
    return _read_log_probabilities(saved.read_bytes())


def _failure(program: str, model: Path, status: int) -> Exception:
    """Return the error for a failed run, which is a `RejectedError` only if the model is at fault.

    llama-perplexity may exit before its log is written, so the reason comes from llama-bench, which is built with it.
    """
    one_token = ("-p", 1, "-n", 0, "-r", 1, "-t", 1, "-ngl", 0)
    bench = run_program([Path(program).with_name("llama-bench"), "-v", "-m", model, *one_token])
    logged = re.search(r"error loading model: (.*)|GGML_ASSERT.*", bench.stderr)
    if not logged:
        return UntriedError(f"llama-perplexity ended with status {status}")
    reason = " ".join((logged[1] or logged[0]).split())
    return UntriedError(reason) if "unknown model architecture" in reason else RejectedError(reason)


def _read_log_probabilities(data: bytes) -> tuple[Tensor, Tensor]:
    """Parse the saved file: a header, the token ids, and a row for each scored position.

    A row has a float32 step and minimum, and then a 16-bit code q for each token: log p = minimum + step · q.
    """
    vocabulary = int(np.frombuffer(data, "<i4", count=1, offset=_VOCABULARY_OFFSET)[0])
    ids = np.frombuffer(data, "<i4", count=TOKENS, offset=_HEADER_BYTES)
    rows = np.frombuffer(data, "<u2", offset=_HEADER_BYTES + ids.nbytes).reshape(TOKENS // 2 - 1, -1)
    step, minimum = np.hsplit(rows[:, :4].copy().view("<f4"), 2)
    codes = rows[:, 4 : 4 + vocabulary]
    ids = np.concatenate([[_BOS], ids[1:]])  # llama.cpp starts each window with BOS.
    return torch.tensor(ids), torch.tensor(codes * step + minimum)
