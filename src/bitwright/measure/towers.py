"""The Hessians of a tower's linears, from the calibration's pictures. Without gradients, patches count alike."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from bitwright.calibrate.windows import Windows
from bitwright.measure.hessians import Accumulator
from bitwright.measure.measurements import Measurements
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.hooks import hooked
from bitwright.model.weights.weight import Weight
from bitwright.progress import Reporter

_PASS_BYTES = 1 << 30


@torch.no_grad()
def measure_towers(
    model: BlockModel, windows: Windows, weights: Sequence[Weight], saving: Measurements, room: int, reporter: Reporter
) -> None:
    """Those that are not saved yet, in as many passes as it takes to stay within `room`."""
    rows = [row for row, images in enumerate(windows.images) if images]
    groups = list(
        _groups([w for w in weights if len(w.fills) == 1 and not saving.has(w.input_group)], min(room, _PASS_BYTES))
    )
    if not rows or not groups:
        return
    with reporter.stage("Measuring the towers", len(groups) * len(rows)) as advance:
        for group in groups:
            sums = {weight: Accumulator(weight.shape[0], weight.shape[1], model.backend) for weight in group}
            with hooked(model, {w.fills[0]: partial(_add, own) for w, own in sums.items()}, {}):
                for row in rows:
                    model.record(windows.calibration[row : row + 1], windows.images[row : row + 1])
                    advance(1)
            for weight, own in sums.items():
                saving.save(weight.input_group, [own.finish(max(1, own.tokens))])


def _add(sums: Accumulator, x: Tensor, _expert: int | None) -> Tensor:
    rows = x.reshape(-1, len(sums.lower))
    sums.add_vectors(rows)
    sums.tokens += len(rows)
    return x


def _groups(weights: Sequence[Weight], room: int) -> Iterator[list[Weight]]:
    group: list[Weight] = []
    for weight in weights:
        if group and sum(4 * own.shape[1] ** 2 for own in (*group, weight)) > room:
            yield group
            group = []
        group.append(weight)
    if group:
        yield group
