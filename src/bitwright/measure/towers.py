"""The Hessians of a vision tower's linears, from the calibration's pictures.

No gradient reaches a tower here, so patches count alike and H = Σ x xᵀ.
"""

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

#: One pass over the pictures sums at most so many bytes of Hessians.
_PASS_BYTES = 1 << 30


@torch.no_grad()
def measure_towers(
    model: BlockModel,
    windows: Windows,
    weights: Sequence[Weight],
    measurements: Measurements,
    room: int,
    reporter: Reporter,
) -> None:
    """Measure and save the Hessians that these weights lack, in as many passes as it takes to stay within `room`."""
    with_images = [window for window, images in enumerate(windows.images) if images]
    lacking = [weight for weight in weights if len(weight.fills) == 1 and not measurements.has(weight.input_group)]
    passes = list(_split_into_passes(lacking, min(room, _PASS_BYTES)))
    if not with_images or not passes:
        return
    with reporter.stage("Measuring the towers", len(passes) * len(with_images)) as advance:
        for of_pass in passes:
            sums = {weight: Accumulator(weight.shape[0], weight.shape[1], model.backend) for weight in of_pass}
            with hooked(model, {weight.fills[0]: partial(_add_inputs, H) for weight, H in sums.items()}, {}):
                for window in with_images:
                    # Recording a window runs the tower, and no block of the language model.
                    model.record(windows.calibration[window : window + 1], windows.images[window : window + 1])
                    advance(1)
            for weight, H in sums.items():
                measurements.save(weight.input_group, [H.finish(max(1, H.tokens))])


def _add_inputs(H: Accumulator, x: Tensor, _expert: int | None) -> Tensor:
    patches = x.reshape(-1, len(H.lower))
    H.add_vectors(patches)
    H.tokens += len(patches)
    return x


def _split_into_passes(weights: Sequence[Weight], room: int) -> Iterator[list[Weight]]:
    """Yield consecutive weights whose float32 Hessians fit `room` bytes together, and at least one at a time."""
    group: list[Weight] = []
    for weight in weights:
        if group and sum(4 * member.shape[1] ** 2 for member in (*group, weight)) > room:
            yield group
            group = []
        group.append(weight)
    if group:
        yield group
