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
from bitwright.formats.read.model import open_any
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Weights
from bitwright.pipeline.source import Source

WINDOWS, LENGTH = 6, 128


class OneKind(Weights):
    def __init__(self, source, rounded, kind):
        super().__init__(source.source, source.inventory)
        self.rounded, self.kind = rounded, kind

    def load(self, weight, part=slice(None)):
        if weight.part == self.kind:
            return self.rounded.load(self.rounded.inventory.weights[weight.name], part)
        return super().load(weight, part)


def losses(model, text, folder):
    bitwright.quantize(model, folder, bits=4, group_size=64, effort="quick")
    reporter = bitwright.Reporter()
    source, rounded = Source(model, reporter, Resources.of("cpu", None)), Weights(open_any(folder))
    kinds = dict.fromkeys(weight.part for weight in source.inventory.weights.values() if weight.quantizable)
    each = [Compared(kind, 0, BlockModel(OneKind(source.weights, rounded, kind))) for kind in kinds]
    windows = spread_windows(source.tokenizer.encode(text), WINDOWS, LENGTH, "the text")
    with fast_matmul():
        return compare_models(Compared(model, 0, source.model), each, Scored(windows, ""), reporter).artifacts


def main() -> None:
    text, by_kind = Path(sys.argv[1]).read_text(encoding="utf-8"), defaultdict(list)
    for model in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            for score in losses(model, text, Path(folder, "rounded")):
                by_kind[score.artifact].append(score.kl)
    for kind, own in by_kind.items():
        print(f"{kind}: {statistics.geometric_mean(own):.2g}, from {', '.join(f'{kl:.2g}' for kl in own)}")


if __name__ == "__main__":
    main()
