"""`bitwright compare`."""

import os
from collections.abc import Sequence
from pathlib import Path

from bitwright.checkpoint.layout import read_checkpoint
from bitwright.checkpoint.locate import Location
from bitwright.errors import BitwrightError
from bitwright.evaluate.contest import Entrant, run_contest
from bitwright.evaluate.results import Comparison
from bitwright.evaluate.text import BUILT_IN, LENGTH, built_in_text, spread_windows
from bitwright.families.inventory import take_inventory
from bitwright.formats.registry import open_tensors
from bitwright.measure.documents import read_documents
from bitwright.progress import Reporter
from bitwright.runner.matmul import fast_matmul
from bitwright.runner.memory import retained_heap
from bitwright.runner.tokenizer import Tokenizer


@fast_matmul()
@retained_heap()
def compare(
    source: Location,
    artifacts: Location | Sequence[Location],
    *,
    text: Location | None = None,
    windows: int | None = None,
    length: int | None = None,
    reporter: Reporter | None = None,
) -> Comparison:
    """Run each artifact's written files beside the source, and measure what was lost.

    Args:
        source: The original model: a folder, or a Hub id with an optional `@revision`.
        artifacts: One or more quantized models, named likewise.
        text: A file of text or conversations. By default a short built-in sample, which calibration never uses.
        windows: How many windows, spread evenly over the text. By default up to 16.
        length: Tokens per window. By default 256.
    """
    names = [artifacts] if isinstance(artifacts, str | os.PathLike) else list(artifacts)
    if not names:
        raise BitwrightError("There is nothing to compare. Name at least one quantized model after the source.")
    if (windows is not None and windows < 1) or (length is not None and length < 2):
        raise BitwrightError("A comparison needs at least one window of two tokens. Raise --windows or --length.")
    original, *others = (read_checkpoint(name).require_complete() for name in (source, *names))
    inventory = take_inventory(original.config, open_tensors(original).tensors)
    tokenizer = Tokenizer(original.on_disk(weights=False), inventory)
    if text is None:
        label, content = BUILT_IN, built_in_text()
    else:
        label, content = os.fspath(text), "\n\n".join(read_documents(Path(text).expanduser(), tokenizer.render_chat))
    ids = spread_windows(tokenizer.encode(content), windows, length or inventory.longest(LENGTH), label)
    for name, other in zip(names, others, strict=True):
        if other.has_tokenizer and not tokenizer.agrees_with(Tokenizer(other.on_disk(weights=False), inventory)):
            raise BitwrightError(
                f"{name} has another tokenizer than {source}, so their predictions cannot be compared. "
                "Name the model that it was made from."
            )
    entrants = [Entrant.of(other.on_disk(), os.fspath(name)) for name, other in zip(names, others, strict=True)]
    return run_contest(Entrant.of(original.on_disk(), os.fspath(source)), entrants, ids, label, reporter or Reporter())
