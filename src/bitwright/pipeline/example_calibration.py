"""The calibration of an embedder, a reranker or a classifier: separate examples, where a language model has windows.

Such a model cannot write text. Its examples are made of the built-in queries and passages, or of the user's.
"""

from collections.abc import Iterator
from random import Random

from torch import Tensor

from bitwright.allocate.plan import SELF
from bitwright.calibrate import MIN_TOKENS
from bitwright.calibrate.corpus import Corpus, CorpusReader, Searcher
from bitwright.calibrate.library import BUILT_IN, library_corpus
from bitwright.calibrate.windows import Windows, even_shares
from bitwright.errors import BitwrightError
from bitwright.measure.sample import validation_shape
from bitwright.model.run.examples import as_windows
from bitwright.pipeline.calibration import Calibration, Calibrator
from bitwright.pipeline.calibration_text import TextSource, is_self, locate_text
from bitwright.pipeline.request import Text
from bitwright.text.examples import Encoder, Example

#: One in so many passages and queries is held out to validate on, with all the examples that are made of it.
_HELD_OUT_EVERY = 10
#: Each query is paired with so many passages. The first is usually relevant, and the others are not.
_CANDIDATES = 2
#: A passage of a pair has at most so many characters. Each pair gives one score, so many short ones say more.
_PAIRED_CHARACTERS = 400


class ExampleCalibrator(Calibrator):
    """Provides the calibration of a model with a readout, all of which is read on construction."""

    def _read_sources(self) -> Calibration:
        sources = self._settings.sources or (BUILT_IN,)
        if any(map(is_self, sources)):
            raise BitwrightError(
                f"{self._source.name} does not generate, so it cannot write its own text. Drop --calibration {SELF}."
            )
        encoder = Encoder(self._source.tokenizer, self._source.inventory)
        texts, corpora = zip(*map(self._read_corpus, sources), strict=True)
        splits = [corpus.split(_HELD_OUT_EVERY) for corpus in corpora]
        seed = self._settings.seed
        available = [_first(_examples(most, encoder, seed), self.tokens) for most, _ in splits]
        shares = even_shares(self.tokens, list(map(_tokens, available)))
        self._check_enough(sum(shares), texts)

        chosen = [_first(iter(examples), share) for examples, share in zip(available, shares, strict=True)]
        if not all(chosen):
            raise BitwrightError(f"{self.tokens} tokens are too few for an example of each source. Raise --tokens.")
        self._shares = [(text, Windows(_windows(examples))) for text, examples in zip(texts, chosen, strict=True)]
        held_out_tokens = validation_shape(sum(map(_tokens, chosen))).tokens // len(sources)
        held_out = [one for _, few in splits for one in _first(_examples(few, encoder, seed), held_out_tokens)]
        windows = Windows(_windows([one for part in chosen for one in part]), _windows(held_out) if held_out else None)
        if len(sources) == 1:
            return Calibration(windows, self._record(windows, texts[0]))
        records = tuple(self._record(part, text) for text, part in self._shares if isinstance(part, Windows))
        return Calibration(windows, self._record(windows, TextSource("mixed"), records))

    def _read_corpus(self, given: Text) -> tuple[TextSource, Corpus]:
        if isinstance(given, str) and given == BUILT_IN:
            return TextSource("built-in", BUILT_IN), library_corpus()
        text, content = locate_text(given, self._reporter)
        reader = CorpusReader(self._source.tokenizer, self._reporter, self._source.resources.memory, trim=True)
        corpus = reader.corpus(content, self._work if self._work.is_dir() else None)
        if not corpus.passages and not corpus.queries:
            raise BitwrightError(f"There is no text in {text.label}. Give --calibration FILE with some.")
        if not corpus.passages and self._source.inventory.readout and self._source.inventory.readout.takes_pairs:
            raise BitwrightError(f"{text.label} has only queries, and the model reads pairs. Give each its passages.")
        return text, corpus

    def _check_enough(self, tokens: int, texts: tuple[TextSource, ...]) -> None:
        """Refuse too little text, and say so if there is far less than usual. Whole examples seldom fill a count."""
        labels = " with ".join(text.label for text in texts)
        is_exact = self._settings.tokens is not None
        if tokens < MIN_TOKENS // 2 or (is_exact and tokens < 0.9 * self.tokens - _PAIRED_CHARACTERS):
            fewer = f", or ask for --tokens {tokens}" if tokens >= MIN_TOKENS else ""
            raise BitwrightError(f"{labels} gives only {tokens:,} of {self.tokens:,} tokens. Give more text{fewer}.")
        if not is_exact and 2 * tokens < self.tokens:
            self._reporter.notice(
                f"{labels} gives {tokens:,} tokens, fewer than the usual {self.tokens:,}. More text would give a "
                "closer model."
            )


def _examples(corpus: Corpus, encoder: Encoder, seed: int) -> Iterator[Example]:
    """Yield a corpus's examples in random order: first those of its own texts, and then those cut from them."""
    random = Random(seed)
    made_up = corpus.made_up_queries(random)
    if encoder.readout.takes_pairs:
        searcher = Searcher([passage[:_PAIRED_CHARACTERS] for passage in corpus.passages])
        for queries in (corpus.queries, made_up):
            for query in random.sample(queries, len(queries)):
                yield from (encoder.pair(query.text, found) for found in searcher.candidates(query, _CANDIDATES))
        return
    whole = [(query.text, True) for query in corpus.queries] + [(passage, False) for passage in corpus.passages]
    cut = [(query.text, True) for query in made_up] + [(sentence, False) for sentence in corpus.sentences()]
    for texts in (whole, cut):
        yield from (encoder.text(text, is_query=is_query) for text, is_query in random.sample(texts, len(texts)))


def _first(examples: Iterator[Example], tokens: int) -> list[Example]:
    """Return the first examples, up to so many tokens."""
    taken = []
    for example in examples:
        if 0 < len(example.ids) <= tokens:
            taken.append(example)
            tokens -= len(example.ids)
        elif example.ids and taken:
            break
    return taken


def _tokens(examples: list[Example]) -> int:
    return sum(len(example.ids) for example in examples)


def _windows(examples: list[Example]) -> Tensor:
    return as_windows(sorted((example.ids for example in examples), key=len))
