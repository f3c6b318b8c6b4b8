"""One forward pass for the runtimes that round activations: what each matrix reads, and what each cache holds."""

from collections.abc import Sequence
from dataclasses import dataclass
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
from bitwright.measure.probe import head_input_group, random_tokens
from bitwright.measure.smoothing import TRIAL_TOKENS, Smoothing, channel_scales, load_smoothing
from bitwright.model.run.blocks import BlockModel, Stream
from bitwright.model.run.examples import token_count
from bitwright.model.run.hooks import hooked
from bitwright.model.weights.smoothing import SmoothingMapping, find_smoothing_mappings
from bitwright.model.weights.weight import Weight
from bitwright.progress import Reporter
from bitwright.recipe import current_recipe
from bitwright.store.damage import discard_damaged
from bitwright.store.scratch import Saved, save_with_notes

#: The pass runs about this many tokens at most.
TOKENS = 8192

_CACHED = "keys", "values"


@dataclass(frozen=True)
class Observations:
    """A folder of observed activations, with a file for each block and one for the head.

    A layer's experts are pooled, so none goes unseen.
    """

    folder: Path
    #: The most octaves that a scale leaves above the largest value seen.
    headroom: int

    def inputs(self, weight: Weight) -> Inputs | None:
        """Return what was seen of a matrix's inputs, or None if text never reaches it."""
        return self._load(weight.layer, weight.input_group)

    def input_scale(self, weight: Weight, rounding: Activations, scales: Tensor | None) -> Tensor:
        """Return the scale [1] for a matrix's inputs, once they are divided by the smoothing `scales`.

        Weights that read the same tensor get the same scale.
        """
        inputs = self.inputs(weight)
        return self._scale(rounding, inputs.divided(scales) if inputs else None)

    def cache_scales(self, weight: Weight) -> Tensor:
        """Return the FP8 scales [2] of the keys and values of the attention that a weight belongs to."""
        observed = [self._load(weight.layer, f"{weight.name}.{kind}") for kind in _CACHED]
        return torch.cat([self._scale(FP8_CACHE, inputs) for inputs in observed])

    def smoothing(self, layer: int | None) -> Smoothing:
        """Return each place in a block where smoothing can be folded in, with its channel scales."""
        return load_smoothing(self.path(layer)) if self.path(layer).exists() else {}

    def path(self, layer: int | None) -> Path:
        """Return the file of a block, or that of the head for None."""
        return self.folder / f"{'head' if layer is None else layer}.safetensors"

    def _scale(self, rounding: Activations, inputs: Inputs | None) -> Tensor:
        scale = inputs.calibrated(rounding, self.headroom).scale if inputs else None
        return torch.ones(1) if scale is None else scale

    def _load(self, layer: int | None, name: str) -> Inputs | None:
        if not self.path(layer).exists():
            return None
        saved = Saved(self.path(layer))
        if f"{name}.sample" not in saved.tensors:
            return None
        return Inputs(*(saved.load(f"{name}.{field}") for field in Inputs._fields))


@torch.no_grad()
def observe(
    model: BlockModel, windows: Windows | None, cached: Sequence[Weight], folder: Path, reporter: Reporter
) -> Observations:
    """Observe the activations on some of the windows, or else on random tokens, unless the folder has them already.

    `cached` has a weight of each attention whose keys and values are to be observed too.
    """
    inventory = model.inventory
    recipe = current_recipe()
    observations = Observations(folder, recipe.headroom_octaves if windows else recipe.blind_headroom_octaves)
    folder.mkdir(exist_ok=True)
    discard_damaged(folder.glob("[!.]*.safetensors"), reporter)
    if all(observations.path(layer).exists() for layer in (*range(inventory.layers), None)):
        return observations

    windows = windows or Windows(random_tokens(inventory))
    count = len(windows.calibration)
    chosen = spread(count, min(count, max(1, TOKENS * count // windows.tokens)))
    ids = windows.calibration[chosen]
    tokens = token_count(ids)
    images = [windows.images[int(index)] for index in chosen] if windows.images else []
    # The chunks run in order, so that the same tokens are kept each time.
    with reporter.stage("Observing activations", inventory.layers) as advance, overlapping(allowed=False):
        stream = model.start(model.record(ids, images))
        trial = model.start(model.record(random_tokens(inventory)[:1, :TRIAL_TOKENS]))
        for layer in range(inventory.layers):
            with model.loaded(layer):
                mappings = find_smoothing_mappings(model, layer, trial.chunks[0], trial.states[0])
                trial.states[0] |= model.run(layer, trial.chunks[0], trial.states[0])
            observers = _observe_block(model, layer, stream, tokens, cached)
            _save(model, observers, mappings, observations.path(layer))
            release_memory()
            advance(1)
        last = {}
        if inventory.graph.head:
            head = last[head_input_group(inventory)] = Observer(tokens)
            head(model.leave(stream))
        _save(model, last, [], observations.path(None))
    return observations


def _observe_block(
    model: BlockModel, layer: int, stream: Stream, tokens: int, cached: Sequence[Weight]
) -> dict[str, Observer]:
    """Advance the stream through a block, and return the observers of its caches and input groups by name."""
    observers: dict[str, Observer] = {}
    cache_hooks = {}
    for weight in cached:
        if weight.layer == layer and weight.fills:
            keys, values = (observers.setdefault(f"{weight.name}.{kind}", Observer(tokens)) for kind in _CACHED)
            cache_hooks[weight.fills[0]] = keys.cached, values.cached

    input_hooks: dict[str, Observer] = {}
    for weight in model.inventory.weights.values():
        if weight.layer == layer and weight.roundable and weight.fills and weight.input_group not in observers:
            parameter = weight.fills[0]
            is_routed = len(model.graph.shapes[parameter]) > 2
            expected = tokens * model.inventory.top_k if is_routed else tokens
            observers[weight.input_group] = input_hooks.setdefault(parameter, Observer(expected))

    with hooked(model, input_hooks, cache_hooks):
        model.advance(layer, stream)
    return observers


def _save(model: BlockModel, observers: dict[str, Observer], mappings: list[SmoothingMapping], path: Path) -> None:
    """Save what the observers have seen, and the channel scales of each smoothing mapping."""
    seen: dict[str, Inputs] = {}
    tensors: dict[str, Tensor] = {}
    for name, observer in observers.items():
        inputs = observer.inputs()
        if not inputs:
            continue
        if not inputs.largest.isfinite().all():
            raise BitwrightError(f"The activations at {name} overflow float32. Check that the model runs.")
        seen[name] = inputs
        tensors |= {f"{name}.{field}": tensor for field, tensor in inputs._asdict().items()}
    for mapping in mappings:
        reader = model.inventory.weights[mapping.readers[0]]
        scales = channel_scales(model.weights, mapping, seen[reader.input_group].squares)
        tensors[f"{mapping.divided[0]}.scales"] = scales
    save_with_notes(tensors, mappings, path)
