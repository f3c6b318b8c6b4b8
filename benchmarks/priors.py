"""Measure the priors of quick effort: python benchmarks/priors.py TEXT MODEL...

Each kind of matrix is rounded alone to 4/64. Use text that no result is reported on.
"""

import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import bitwright
from bitwright.backend.matmul import fast_matmul
from bitwright.backend.resources import Resources
from bitwright.evaluate.comparison import Compared, compare_models
from bitwright.evaluate.text import Scored, spread_windows
from bitwright.formats.read.model import open_model
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Transform, Weights
from bitwright.pipeline.source import Source

WINDOWS = 6
LENGTH = 128


class OneKind(Transform):
    """Replaces the weights of one kind, such as every `q_proj`, by those of a rounded model."""

    name = "one kind"

    def __init__(self, rounded: Weights, kind: str) -> None:
        self.rounded = rounded
        self.kind = kind

    def changes(self, weight):
        return weight.part == self.kind

    def apply(self, weight, part, before):
        return self.rounded.load(self.rounded.inventory.weights[weight.name], part)


def losses(model, text, folder):
    """Return a score for each kind of matrix in a model, with that kind alone rounded."""
    bitwright.quantize(model, folder, bits=4, group_size=64, effort="quick")
    reporter = bitwright.Reporter()
    source = Source(model, reporter, Resources.of("cpu", None))
    rounded = Weights(open_model(folder))
    kinds = dict.fromkeys(weight.part for weight in source.inventory.weights.values() if weight.quantizable)
    variants = [Compared(kind, 0, BlockModel(source.weights.then(OneKind(rounded, kind)))) for kind in kinds]
    windows = spread_windows(source.tokenizer.encode(text), WINDOWS, LENGTH, "the text")
    with fast_matmul():
        return compare_models(Compared(model, 0, source.model), variants, Scored(windows, ""), reporter).artifacts


def main() -> None:
    """Print each kind's KL in every model, and their geometric mean."""
    text = Path(sys.argv[1]).read_text(encoding="utf-8")
    by_kind = defaultdict(list)
    for model in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            for score in losses(model, text, Path(folder, "rounded")):
                by_kind[score.artifact].append(score.kl)
    for kind, kls in by_kind.items():
        print(f"{kind}: {statistics.geometric_mean(kls):.2g}, from {', '.join(f'{kl:.2g}' for kl in kls)}")


if __name__ == "__main__":
    main()
