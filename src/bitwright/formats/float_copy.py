"""Write a model in a format without rounding any weight, for another program to read."""

from collections.abc import Callable
from pathlib import Path

from bitwright.codecs.scheme import FLOAT
from bitwright.formats.base import Contents, Format, Outcome
from bitwright.model.weights.loader import Weights
from bitwright.text.tokenizer import Tokenizer


def _no_tokenizer() -> Tokenizer:
    raise NotImplementedError("this copy has no tokenizer")


def write_float(
    target: Format, weights: Weights, folder: Path, tokenizer: Callable[[], Tokenizer] = _no_tokenizer
) -> None:
    """Write the weights and the format's config into a folder. Only a GGUF asks for the tokenizer."""
    target = target.with_weights(weights)
    writer = target.writer(folder)
    keep = target.keeper()
    outcomes = {}
    for name, weight in weights.inventory.weights.items():
        tensors = keep(weight, weights.load(weight))
        writer.add({stored: [tensor] for stored, tensor in tensors.items()})
        outcomes[name] = [Outcome(str(FLOAT), tuple(tensors), 0)]
    writer.finish()
    target.describe(Contents(folder, "twin", dict.fromkeys(outcomes, (FLOAT,)), outcomes, tokenizer))
