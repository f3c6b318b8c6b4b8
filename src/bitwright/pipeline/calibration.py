"""Decide where calibration text comes from, and turn it into windows of tokens."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from safetensors.torch import load_file

from bitwright.allocate.plan import CalibrationRecord
from bitwright.checkpoint.locate import HUB_ID, Location
from bitwright.errors import BitwrightError, UnreachableError
from bitwright.measure import sampling
from bitwright.measure.documents import fetch_dataset, read_documents
from bitwright.measure.statistics import save_atomically
from bitwright.measure.windows import MIN_TOKENS, WINDOW, Windows, cut_windows, default_tokens, window_shape
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter

DEFAULT_DATASET = "NeelNanda/pile-10k"


@dataclass(frozen=True)
class Calibration:
    windows: Windows
    record: CalibrationRecord


class Calibrator:
    """Text that is read is read on construction, so that bad text fails at once. Writing text waits for `get`."""

    def __init__(
        self, source: Source, text: Location | None, tokens: int | None, seed: int, work: Path, reporter: Reporter
    ) -> None:
        if tokens is not None and tokens < MIN_TOKENS:
            raise BitwrightError(f"--tokens {tokens} is too few. Ask for at least {MIN_TOKENS}; 32768 is usual.")
        self._source, self._seed, self._work, self._reporter = source, seed, work, reporter
        self.tokens = tokens or default_tokens(source.inventory)
        self._ready: Calibration | None = None
        if text is not None:
            self._ready = self._read(text, exact=tokens is not None)
        elif not sampling.fits_in_memory(source.inventory):
            reporter.notice(f"The model is too large to write its own calibration text here; using {DEFAULT_DATASET}.")
            try:
                self._ready = self._read(DEFAULT_DATASET, exact=tokens is not None)
            except UnreachableError as error:
                raise UnreachableError(
                    f"The model is too large to write its own calibration text on this machine, and the default data "
                    f"set, {DEFAULT_DATASET}, cannot be reached. Give --calibration FILE with your own text."
                ) from error

    @property
    def ready(self) -> Calibration | None:
        return self._ready

    def get(self) -> Calibration:
        if self._ready is None:
            self._ready = self._write()
        save_windows(self._ready.windows, saved_path(self._work, self._ready.record.sha256))
        return self._ready

    def _read(self, text: Location, *, exact: bool) -> Calibration:
        name, tokenizer = os.fspath(text), self._source.tokenizer
        path = Path(name).expanduser()
        looks_like_file = name.lower().endswith((".txt", ".raw", ".json", ".jsonl", ".gz", ".parquet", ".csv", ".md"))
        dataset = HUB_ID.fullmatch(name) if isinstance(text, str) and not looks_like_file and not path.exists() else None
        documents = read_documents(fetch_dataset(*dataset.groups()) if dataset else path, tokenizer.render_chat)
        windows = cut_windows(documents, tokenizer, self.tokens, self._source.inventory.longest(WINDOW), exact=exact)
        if windows.calibration.numel() < 0.99 * self.tokens:
            self._reporter.notice(
                f"{name} gives {windows.calibration.numel():,} tokens, fewer than the usual {self.tokens:,}. "
                "More text would give a closer model."
            )
        return _calibration(windows, "dataset" if dataset else "file", name)

    def _write(self) -> Calibration:
        source = self._source
        shape = window_shape(self.tokens, source.inventory.longest(sampling.LENGTH))
        path = saved_path(self._work, source.key(shape, self._seed, source.tokenizer.fingerprint))
        if not path.exists():
            written = sampling.write_text(source.model, source.tokenizer, shape, self._seed, self._reporter)
            save_windows(Windows(written), path)
        return _calibration(load_windows(path), "self-written", None)


def saved_path(work: Path, key: str) -> Path:
    return work / f"tokens-{key[:20]}.safetensors"


def save_windows(windows: Windows, path: Path) -> None:
    save_atomically({name: ids for name, ids in vars(windows).items() if ids is not None}, path)


def load_windows(path: Path) -> Windows:
    return Windows(**{name: ids.clone() for name, ids in load_file(path).items()})


def _calibration(windows: Windows, kind: Literal["self-written", "file", "dataset"], name: str | None) -> Calibration:
    ids = windows.calibration
    record = CalibrationRecord(kind=kind, name=name, tokens=ids.numel(), length=ids.shape[1], sha256=windows.sha256)
    return Calibration(windows, record)
