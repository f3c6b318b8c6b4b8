"""A corpus is the queries and passages from which the examples of a model with a readout are made.

A model with a readout is an embedder, a reranker or a classifier. Calibration and comparisons use different corpora.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from bitwright.calibrate.documents import Reader
from bitwright.calibrate.layouts import PASSAGE_FIELDS, QUERY_FIELDS
from bitwright.calibrate.passages import PASSAGE, sample, spread
from bitwright.textfiles import well_formed

#: While records pass as text, these stand between a query and its passages, and for the newlines in a record.
#: Unicode keeps both for such uses.
_BETWEEN_TEXTS = "\ufdd0"
_NEWLINE = "\ufdd1"
#: A paragraph of more characters than this is a list of texts, one to a line.
_PARAGRAPH = 2000
#: Of a longer corpus, so many characters are kept, from all over it.
_MOST_CHARACTERS = 2**21
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^a-z])|(?<=[。！？।])")
_WORD = re.compile(r"\w+")


class Query(NamedTuple):
    """A query, with any passages that came with it."""

    text: str
    passages: tuple[str, ...] = ()


class Corpus(NamedTuple):
    """Queries, and all the passages."""

    queries: list[Query]
    passages: list[str]

    @classmethod
    def of(cls, queries: str, texts: Iterable[str]) -> "Corpus":
        """Return the corpus of a query on each line, and of the passages of some texts."""
        return cls(list(map(Query, queries.splitlines())), [passage for text in texts for passage in _passages(text)])

    def split(self, every: int) -> tuple["Corpus", "Corpus"]:
        """Return most of the corpus, and one in so `every` of its queries and passages."""
        most = Corpus(*([item for index, item in enumerate(items, 1) if index % every] for items in self))  # type: ignore[arg-type]
        return most, Corpus(self.queries[every - 1 :: every], self.passages[every - 1 :: every])

    def sentences(self) -> list[str]:
        """Return the sentences of the passages that have several."""
        split = (
            [sentence for sentence in _SENTENCE_END.split(passage) if sentence.strip()] for passage in self.passages
        )
        return [sentence for sentences in split if len(sentences) > 1 for sentence in sentences]

    def made_up_queries(self, random: Random) -> list[Query]:
        """Return a few neighbouring words of each sentence, as someone might type them in a search."""
        queries = []
        for sentence in self.sentences() or self.passages:
            words = sentence.split()
            length = random.randint(2, 9)
            start = random.randint(0, max(0, len(words) - length))
            queries.append(Query(" ".join(words[start : start + length])[:80]))
        return queries


class Searcher:
    """Finds passages for a query by the rare words that they share, as a first stage would for a reranker."""

    def __init__(self, passages: list[str]) -> None:
        self._passages = list(dict.fromkeys(passages))
        self._words = [set(_WORD.findall(passage.lower())) for passage in self._passages]
        counts = Counter(word for words in self._words for word in words)
        self._rarity = {word: math.log(len(self._passages) / count) for word, count in counts.items()}

    def candidates(self, query: Query, count: int) -> list[str]:
        """Return up to so many passages: those that came with the query, and then the likeliest of the others."""
        words = sorted(set(_WORD.findall(query.text.lower())))
        scores = [sum(self._rarity[word] for word in words if word in found) for found in self._words]
        # Passages with no word in common come in another order for each query.
        order = Random(query.text).sample(range(len(scores)), len(scores))
        found = (self._passages[index] for index in sorted(order, key=scores.__getitem__, reverse=True)[:count])
        return list(dict.fromkeys([*query.passages, *found]))[:count]


def evenly(items: list[Any], most: int) -> list[Any]:
    """Return at most so many of the items, from all over the list."""
    return [items[index] for index in spread(len(items), min(len(items), max(0, most)))]


class CorpusReader(Reader):
    """Reads the user's text as a corpus. A record is one text, or a query with its passages."""

    def corpus(self, source: Path | Iterable[Any], folder: Path | None = None) -> Corpus:
        """Return the corpus of a source. A long one waits in a temporary file in `folder`."""
        parts = sample(self.read(source), _MOST_CHARACTERS, _MOST_CHARACTERS // PASSAGE, folder=folder)
        queries = []
        passages: list[str] = []
        for text in (text for part in parts for text in _passages(part)):
            first, *others = text.replace(_NEWLINE, "\n").split(_BETWEEN_TEXTS)
            if others:
                queries.append(Query(first, tuple(filter(None, others))))
            passages += filter(None, others or [first])
        return Corpus(queries, list(dict.fromkeys(passages)))

    def _document(self, record: Any, place: str, folder: Path) -> str:
        texts = _query_and_passages(record) or [super()._document(record, place, folder)]
        return _BETWEEN_TEXTS.join(re.sub(r"\r?\n", _NEWLINE, well_formed(text).strip()) for text in texts)


def _query_and_passages(record: Any) -> list[str]:
    """Return a record's query followed by its passages, or nothing if it is another kind of record."""
    if isinstance(record, list | tuple):
        return list(record) if len(record) > 1 and all(isinstance(text, str) for text in record) else []
    fields = {str(key).strip().lower(): value for key, value in record.items()} if isinstance(record, Mapping) else {}
    query = next((fields[key] for key in QUERY_FIELDS if isinstance(fields.get(key), str)), "")
    passages = []
    for key in PASSAGE_FIELDS:
        values = fields[key] if isinstance(fields.get(key), list) else [fields.get(key)]
        passages += [value for value in values if isinstance(value, str) and value.strip()]
    return [query, *(passages or [""])] if query.strip() else []


def _passages(text: str) -> Iterator[str]:
    """Yield the paragraphs of a text, or the lines of one that is too long to be a passage."""
    for paragraph in re.split(r"\n[ \t\r]*\n", text):
        for passage in [paragraph] if len(paragraph) <= _PARAGRAPH else paragraph.split("\n"):
            if _WORD.search(passage):
                yield passage.strip(" \t\r\n")
