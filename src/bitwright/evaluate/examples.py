"""The examples that a comparison of an embedder, a reranker or a classifier runs on."""

from importlib.resources import files
from random import Random

from bitwright.calibrate.corpus import Corpus, Searcher, evenly
from bitwright.errors import BitwrightError
from bitwright.evaluate.text import BUILT_IN, Scored, ScoredExample
from bitwright.model.run.examples import as_windows
from bitwright.text.examples import Encoder

#: By default a comparison has up to so many examples.
EXAMPLES = 256
#: A reranker orders so many passages for each query.
CANDIDATES = 8


def built_in_examples(encoder: Encoder, count: int = EXAMPLES) -> Scored:
    """Return examples of the built-in sample's prose and other languages, and of queries about them."""
    folder = files(__package__).joinpath("sample")
    names = (f"{place}{kind}.txt" for kind in ("prose", "languages") for place in ("", "more/"))
    queries, *texts = (folder.joinpath(name).read_text(encoding="utf-8") for name in ("queries.txt", *names))
    return corpus_examples(Corpus.of(queries, texts), encoder, count, BUILT_IN)


def corpus_examples(corpus: Corpus, encoder: Encoder, count: int, name: str) -> Scored:
    """Return up to so many examples. Where the corpus has too few texts, sentences of its passages make up for that."""
    if encoder.readout.takes_pairs:
        searcher = Searcher(corpus.passages)
        queries = evenly(corpus.queries or corpus.made_up_queries(Random(0)), max(1, count // CANDIDATES))
        made = [
            (encoder.pair(query.text, passage), number)
            for number, query in enumerate(queries)
            for passage in searcher.candidates(query, min(count, CANDIDATES))
        ]
    else:
        texts = evenly([(query.text, True) for query in corpus.queries] + [(p, False) for p in corpus.passages], count)
        texts += [(sentence, False) for sentence in evenly(corpus.sentences(), count - len(texts))]
        examples = dict.fromkeys(encoder.text(text, is_query=is_query) for text, is_query in texts)
        made = [(example, number) for number, example in enumerate(examples) if example.ids]
    if len(made) < 2:
        raise BitwrightError(f"{name} gives fewer than two examples to compare on. Give more text, or more --windows.")
    made.sort(key=lambda item: len(item[0].ids))
    windows = as_windows([example.ids for example, _ in made])
    return Scored(windows, name, examples=[ScoredExample(example.texts, group) for example, group in made])
