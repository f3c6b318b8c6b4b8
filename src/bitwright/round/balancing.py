"""Choose the channel scales that `--rotate` folds into norms and up projections, where the stream cannot be rotated.

model/weights/smoothing.py finds where scales can go, and allocate/bases.py says which of them lose least.
"""

from pathlib import Path

import torch
from torch import Tensor

from bitwright.allocate.bases import best_scales, has_grid
from bitwright.backend.memory import release_memory
from bitwright.measure.probe import random_tokens
from bitwright.measure.smoothing import TRIAL_TOKENS, Smoothing, load_smoothing, storable_scales
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.smoothing import SmoothingMapping, find_smoothing_mappings
from bitwright.progress import Reporter
from bitwright.round.pricing import as_reader, sampled
from bitwright.round.tasks import Quantizer, Task
from bitwright.store.scratch import save_with_notes


@torch.no_grad()
def balance(model: BlockModel, quantizer: Quantizer, folder: Path, reporter: Reporter) -> Smoothing:
    """Return the scales of every place that gains from some. The folder keeps them, in a file for each block."""
    files = [folder / f"scales-{layer}" for layer in range(model.inventory.layers)]
    if not all(file.exists() for file in files):
        with reporter.stage("Choosing channel scales", len(files)) as advance:
            trial = model.start(model.record(random_tokens(model.inventory)[:1, :TRIAL_TOKENS]))
            for layer, file in enumerate(files):
                with model.loaded(layer):
                    mappings = find_smoothing_mappings(model, layer, trial.chunks[0], trial.states[0])
                    trial.states[0] |= model.run(layer, trial.chunks[0], trial.states[0])
                if not file.exists():
                    _save(quantizer, mappings, file)
                release_memory()
                advance(1)
    return {mapping: scales for file in files for mapping, scales in load_smoothing(file).items()}


def _save(quantizer: Quantizer, mappings: list[SmoothingMapping], file: Path) -> None:
    chosen = {mapping: _scales(quantizer, mapping) for mapping in mappings}
    gaining = {mapping: scales for mapping, scales in chosen.items() if scales is not None}
    save_with_notes({f"{mapping.divided[0]}.scales": scales for mapping, scales in gaining.items()}, [*gaining], file)


def _scales(quantizer: Quantizer, mapping: SmoothingMapping) -> Tensor | None:
    """Return the best scales for one place, or None. A reader that is never rounded has no say in them."""
    weights = [quantizer.weights.inventory.weights[name] for name in mapping.readers]
    rounded = [weight for weight in weights if weight.quantizable and quantizer.target.schemes(weight)]
    if not rounded or not has_grid(rounded[0].shape[1]) or any(map(quantizer.target.rotates, rounded)):
        return None
    readers = []
    for input_group in dict.fromkeys(weight.input_group for weight in rounded):
        members = [weight for weight in rounded if weight.input_group == input_group]
        task = Task(input_group, slice(0, 1), {weight.name: () for weight in members}, Path())
        ((_, hessians),) = quantizer.hessians([task])
        for weight in members:
            W = quantizer.load(weight, task.experts)
            readers.append(as_reader(quantizer, weight, W, hessians, sampled(quantizer, weight, W, hessians, None)))
    scales = best_scales(readers)
    return None if scales is None else storable_scales(quantizer.weights, mapping, scales)
