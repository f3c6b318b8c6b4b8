"""Read each source of calibration text, and share the windows evenly among the sources."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bitwright.allocate.plan import SELF, TextKind
from bitwright.calibrate import MIN_TOKENS, sampling
from bitwright.calibrate.documents import Pictured, Reader, fetch_dataset
from bitwright.calibrate.images import with_images
from bitwright.calibrate.library import BUILT_IN, library_tokens
from bitwright.calibrate.windows import (
    MIN_DEFAULT_TEXT,
    WINDOW,
    Windows,
    cut_windows,
    even_shares,
    token_stream,
    window_shape,
)
from bitwright.errors import BitwrightError
from bitwright.pipeline.request import Text
from bitwright.pipeline.source import Source
from bitwright.progress import Quiet, Reporter
from bitwright.store.locate import hub_name

#: So many more records with pictures are kept than there are windows, in case some cannot be read.
_SPARE_PICTURES = 8
#: A name with one of these endings is a file, and never a Hub data set.
_FILE_SUFFIXES = (".arrow", ".zst", ".txt", ".raw", ".json", ".jsonl", ".gz", ".parquet", ".csv", ".tsv", ".md")

#: A count of windows, and their length in tokens.
Shape = tuple[int, int]


@dataclass(frozen=True)
class TextSource:
    """One source of calibration text. It has no tokens if the model is to write them."""

    kind: TextKind
    name: str | None = None
    ids: Tensor | None = None
    pictured: list[Pictured] = field(default_factory=list)

    @property
    def label(self) -> str:
        """What messages call this source."""
        return self.name or "the list"


#: A source with its windows, or with the shape of those that the model is to write.
Share = tuple[TextSource, Windows | Shape]


def is_self(source: Text) -> bool:
    """Return whether a source stands for the text that the model writes itself."""
    return isinstance(source, str) and source == SELF


def locate_text(given: Text, reporter: Reporter) -> tuple[TextSource, Path | Iterable[Any]]:
    """Tell a list from a file and from a Hub data set, which is fetched. Return the source and its content."""
    if not isinstance(given, str | os.PathLike):
        return TextSource("list"), given
    name = str(os.fspath(given))
    path = Path(name).expanduser()
    is_file = not isinstance(given, str) or name.lower().endswith(_FILE_SUFFIXES) or path.exists()
    dataset = None if is_file else hub_name(name)
    if dataset:
        return TextSource("dataset", name), fetch_dataset(*dataset, reporter)
    return TextSource("file", name), path


@dataclass(frozen=True)
class TextReader:
    """Cuts one job's calibration text into windows."""

    source: Source
    #: How many tokens are wanted in all.
    tokens: int
    #: Whether the user asked for that count. Otherwise a shorter text gives what it has.
    is_exact: bool
    work: Path
    reporter: Reporter

    def read(self, sources: Sequence[Text]) -> list[Share]:
        """Give each source its share of the windows, and cut those that are not the model's to write."""
        texts = [self._tokenize(source) for source in sources]
        count, length = self._shape(texts)
        available = [count if text.ids is None else max(1, len(text.ids) // length) for text in texts]
        counts = even_shares(count, available)
        shares: list[Share] = []
        for text, share in zip(texts, counts, strict=True):
            if text.ids is None:
                shares.append((text, (share, length)))
                continue
            windows = cut_windows(text.ids, share, length, self.source.tokenizer.opening)
            windows = self._with_pictures(windows, text)
            if text.kind != "built-in" and len(text.ids) < count // len(texts) * length:
                self.reporter.notice(f"{text.label} has only {len(text.ids):,} tokens, less than an even share.")
            shares.append((text, windows))
        total = sum(counts) * length
        if not self.is_exact and total < 0.99 * self.tokens:
            self.reporter.notice(
                f"{' with '.join(text.label for text in texts)} gives {total:,} tokens, fewer than the "
                f"usual {self.tokens:,}. More text would give a closer model."
            )
        return shares

    def _tokenize(self, given: Text) -> TextSource:
        tokenizer = self.source.tokenizer
        if is_self(given):
            return TextSource("self-written")
        if isinstance(given, str) and given == BUILT_IN:
            return TextSource("built-in", BUILT_IN, library_tokens(tokenizer))
        text, content = locate_text(given, self.reporter)
        memory = self.source.resources.memory
        count, _ = window_shape(self.tokens, self.source.inventory.longest(WINDOW))
        reader = Reader(tokenizer, self.reporter, memory, trim=True, pictures=count + _SPARE_PICTURES)
        first_pass = None
        if self.source.resources.max_disk is not None and isinstance(content, Path | Sequence):
            first_pass = Reader(tokenizer, Quiet(), memory, trim=True).read(content)
        folder = self.work if self.work.is_dir() else None
        ids = token_stream(reader.read(content), tokenizer, self.tokens, folder, first_pass=first_pass)
        if not len(ids):
            raise BitwrightError(f"There is no text in {text.label}. Give --calibration FILE with some.")
        return replace(text, ids=ids, pictured=reader.pictured)

    def _with_pictures(self, windows: Windows, text: TextSource) -> Windows:
        if not text.pictured:
            return windows
        if not self.source.inventory.has_towers:
            self.reporter.notice(f"The model has no vision tower, so only the text of {text.label} is used.")
            return windows
        return with_images(windows, text.pictured, self.source.checkpoint.on_disk(weights=False), self.reporter)

    def _shape(self, texts: list[TextSource]) -> Shape:
        """Return the shape of all the windows together, and refuse text that is too short."""
        available = sum(self.tokens if text.ids is None else len(text.ids) for text in texts)
        if available < (self.tokens if self.is_exact else MIN_DEFAULT_TEXT):
            fewer = f", or ask for --tokens {available}" if available >= MIN_TOKENS else ""
            raise BitwrightError(
                f"The calibration text has only {available:,} of {self.tokens:,} tokens. Give more{fewer}."
            )
        tokens = min(self.tokens, available)
        if tokens < MIN_TOKENS * len(texts):
            raise BitwrightError(
                f"{tokens} tokens are too few for {len(texts)} sources. Raise --tokens, or name a folder."
            )
        is_all_written = all(text.ids is None for text in texts)
        longest = self.source.inventory.longest(sampling.LENGTH if is_all_written else WINDOW)
        count, length = window_shape(tokens // len(texts), longest)
        return count * len(texts), length
