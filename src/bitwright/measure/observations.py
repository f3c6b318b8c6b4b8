"""One forward pass for the runtimes that round activations: what each matrix reads, and what each cache holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.backend.threads import overlapping
from bitwright.calibrate.passages import spread
from bitwright.calibrate.windows import Windows
from bitwright.codecs.activations import FP8_CACHE, Activations
from bitwright.errors import BitwrightError
from bitwright.measure.inputs import Inputs, Observer
from bitwright.measure.probe import random_tokens
from bitwright.measure.smoothing import Smoothing, channel_scales
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.hooks import hooked
from bitwright.model.weights.smoothing import SmoothingMapping, find_smoothing_mappings
from bitwright.model.weights.weight import Weight
from bitwright.progress import Reporter
from bitwright.store.damage import discard_damaged
from bitwright.store.scratch import Saved, save_with_notes

TOKENS = 8192
#: The most octaves that a scale leaves above the largest value seen: on text, and on random tokens.
HEADROOM, BLIND_HEADROOM = 2, 4

_TRIAL_TOKENS = 8
_CACHED = "keys", "values"


@dataclass(frozen=True)
class Observations:
    """A file for each block, and one for the head. A layer's experts are pooled, so none goes unseen."""

    folder: Path
    headroom: int

    def inputs(self, weight: Weight) -> Inputs | None:
        """None for a matrix that text never reaches."""
        return self._load(weight.layer, weight.input_group)

    def input_scale(self, weight: Weight, rounding: Activations, scales: Tensor | None) -> Tensor:
        """For inputs that are divided by `scales`. Weights that read the same tensor get the same."""
        return self._scale(rounding, (seen := self.inputs(weight)) and seen.divided(scales))

    def cache_scales(self, weight: Weight) -> Tensor:
        return torch.cat([self._scale(FP8_CACHE, self._load(weight.layer, f"{weight.name}.{k}")) for k in _CACHED])

    def smoothing(self, layer: int | None) -> Smoothing:
        if not self.path(layer).exists():
            return {}
        saved = Saved(self.path(layer))
        folds = (SmoothingMapping(tuple(readers), tuple(divided), offset) for readers, divided, offset in saved.notes())
        return {fold: saved.load(f"{fold.divided[0]}.scales") for fold in folds}

    def path(self, layer: int | None) -> Path:
        return self.folder / f"{'head' if layer is None else layer}.safetensors"

    def _scale(self, rounding: Activations, seen: Inputs | None) -> Tensor:
        scale = seen.calibrated(rounding, self.headroom).scale if seen else None
        return torch.ones(1) if scale is None else scale

    def _load(self, layer: int | None, name: str) -> Inputs | None:
        saved = Saved(self.path(layer)) if self.path(layer).exists() else None
        if saved is None or f"{name}.sample" not in saved.tensors:
            return None
        return Inputs(*(saved.load(f"{name}.{field}") for field in Inputs._fields))


@torch.no_grad()
def observe(
    model: BlockModel, windows: Windows | None, cached: Sequence[Weight], folder: Path, reporter: Reporter
) -> Observations:
    """On some of the windows, or else on random tokens. `cached` has a weight of each attention to be watched."""
    found, inventory = Observations(folder, HEADROOM if windows else BLIND_HEADROOM), model.inventory
    folder.mkdir(exist_ok=True)
    discard_damaged(folder.glob("[!.]*.safetensors"), reporter)
    if all(found.path(layer).exists() for layer in (*range(inventory.layers), None)):
        return found
    windows = windows or Windows(random_tokens(inventory))
    count, length = windows.calibration.shape
    some = spread(count, min(count, max(1, TOKENS // length)))
    ids, images = windows.calibration[some], [windows.images[int(i)] for i in some] if windows.images else []
    # In order, so that the same tokens are kept each time.
    with reporter.stage("Observing activations", inventory.layers) as advance, overlapping(allowed=False):
        stream = model.start(model.record(ids, images))
        trial = model.start(model.record(random_tokens(inventory)[:1, :_TRIAL_TOKENS]))
        for layer in range(inventory.layers):
            with model.loaded(layer):
                folds = find_smoothing_mappings(model, layer, trial.chunks[0], trial.states[0])
                trial.states[0] |= model.run(layer, trial.chunks[0], trial.states[0])
            watchers = _watch(model, layer, ids.numel(), cached, partial(model.advance, layer, stream))
            _save(model, watchers, folds, found.path(layer))
            release_memory()
            advance(1)
        head, watcher = model.graph.head, Observer(ids.numel())
        watcher(model.leave(stream))
        _save(model, {inventory.filling[inventory.ties.get(head, head)][0].input_group: watcher}, [], found.path(None))
    return found


def _watch(
    model: BlockModel, layer: int, tokens: int, cached: Sequence[Weight], run: Callable[[], object]
) -> dict[str, Observer]:
    watchers, input_groups, top_k = dict[str, Observer](), dict[str, str](), model.inventory.top_k
    for weight in model.inventory.weights.values():
        if weight.layer == layer and weight.roundable and weight.fills and weight.input_group not in input_groups:
            input_groups[weight.input_group] = weight.fills[0]
    by_parameter = {
        name: Observer(tokens * (top_k if len(model.graph.shapes[name]) > 2 else 1)) for name in input_groups.values()
    }
    caches = {}
    for weight in (weight for weight in cached if weight.layer == layer and weight.fills):
        keys, values = (watchers.setdefault(f"{weight.name}.{kind}", Observer(tokens)) for kind in _CACHED)
        caches[weight.fills[0]] = keys.cached, values.cached
    with hooked(model, by_parameter, caches):
        run()
    return watchers | {input_group: by_parameter[name] for input_group, name in input_groups.items()}


def _save(model: BlockModel, watchers: dict[str, Observer], folds: list[SmoothingMapping], path: Path) -> None:
    seen = {name: inputs for name, watcher in watchers.items() if (inputs := watcher.inputs())}
    if wild := next((name for name, inputs in seen.items() if not inputs.largest.isfinite().all()), None):
        raise BitwrightError(f"The activations at {wild} overflow float32. Check that the model runs.")
    tensors = {f"{name}.{field}": own for name, inputs in seen.items() for field, own in inputs._asdict().items()}
    for fold in folds:
        squares = seen[model.inventory.weights[fold.readers[0]].input_group].squares
        tensors[f"{fold.divided[0]}.scales"] = channel_scales(model.weights, fold, squares)
    save_with_notes(tensors, folds, path)
