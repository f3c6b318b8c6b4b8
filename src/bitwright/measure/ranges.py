"""The largest activations of a forward pass. We compute in float32, but runtimes hold some of them in float16."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.calibrate.windows import Windows
from bitwright.model.run.blocks import BlockModel, Stream
from bitwright.model.run.hooks import hooked
from bitwright.model.weights.inventory import Inventory
from bitwright.progress import Advance
from bitwright.store.scratch import Saved, save_atomically

FLOAT16_MAX = torch.finfo(torch.float16).max
#: The name under which the hidden state between blocks is recorded.
RESIDUAL = "the residual stream"

#: llama.cpp rounds and sums a matrix's inputs in blocks of this many.
_BLOCK = 32


class Range(NamedTuple):
    """The extremes of one matrix's inputs x, over all tokens."""

    #: max |x|
    peak: float
    #: max |Σ x|, with the sum taken over each block of 32 channels.
    block_sum: float


#: By the name of the parameter that reads the activations, or RESIDUAL.
Ranges = Mapping[str, Range]


def extremes(x: Tensor) -> Tensor:
    """Return the two fields of a `Range` for activations [..., channels], without waiting for their device."""
    whole_blocks = x[..., : x.shape[-1] // _BLOCK * _BLOCK]
    peak = torch.maximum(x.amax(), -x.amin()).float()
    if not whole_blocks.numel():
        return torch.stack([peak, peak])
    sums = whole_blocks.unflatten(-1, (-1, _BLOCK)).sum(-1)
    return torch.stack([peak, sums.abs().amax().float()])


@contextmanager
def recording_ranges(model: BlockModel, stage: int, stream: Stream) -> Iterator[dict[str, Tensor]]:
    """Watch the stream go through a stage. The dictionary that is yielded holds the `extremes` afterwards."""
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def observe(name: str, x: Tensor, _expert: int | None) -> Tensor:
        if x.numel():
            seen[name].append(extremes(x))
        return x

    matrices = (weight for weight in model.inventory.weights.values() if weight.quantizable and weight.layer == stage)
    names = {name for weight in matrices for name in weight.fills if name in model.graph.used}
    recorded: dict[str, Tensor] = {}
    with hooked(model, {name: partial(observe, name) for name in names}, {}):
        yield recorded
    seen[RESIDUAL] = [extremes(state) for state in stream.results(stage)]
    recorded |= {name: torch.stack(values).amax(0).cpu() for name, values in seen.items()}


def head_ranges(model: BlockModel, features: Tensor) -> dict[str, Tensor]:
    """Return what is recorded for the output head, whose input is `features`."""
    return {model.graph.head: extremes(features).cpu()} if model.graph.head else {}


def ranges_file(folder: Path, stage: int) -> Path:
    """Return the file of one block's ranges. The head's stage is the number of blocks."""
    return folder / f"ranges{stage}.safetensors"


def load_ranges(inventory: Inventory, folder: Path) -> Ranges | None:
    """Read the ranges of every block and of the head, or return None if the folder lacks any of them."""
    files = [ranges_file(folder, stage) for stage in range(inventory.layers + 1)]
    if not all(file.exists() for file in files):
        return None
    ranges: dict[str, Range] = {}
    for file in files:
        for name, values in Saved(file).load_all().items():
            found = Range(*values.tolist())
            ranges[name] = Range(*map(max, found, ranges.get(name, found)))
    return ranges


@torch.no_grad()
def measure_ranges(model: BlockModel, windows: Windows, folder: Path, advance: Advance) -> None:
    """Run the windows through the model for the ranges alone, and save those in the folder."""
    stream = model.start(model.record(windows.calibration, windows.images))
    layers = model.inventory.layers
    for layer in range(layers):
        with recording_ranges(model, layer, stream) as recorded:
            model.advance(layer, stream)
        save_atomically(recorded, ranges_file(folder, layer))
        release_memory()
        advance(1)
    save_atomically(head_ranges(model, model.leave(stream)), ranges_file(folder, layers))
