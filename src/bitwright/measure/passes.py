"""Forward through the blocks, then backward. Each step leaves its result on disk, so a rerun continues from it."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from bitwright.families.inventory import Inventory
from bitwright.measure.block import backward_block
from bitwright.measure.experts import record_experts
from bitwright.measure.statistics import Measurements, save_atomically
from bitwright.measure.tables import backward_embedding, backward_head
from bitwright.progress import Advance, Reporter
from bitwright.runner.memory import release_memory
from bitwright.runner.model import BlockModel, chunks

_DONE = "complete"
_BACKWARD_COST = 2.5  # of a block, relative to its forward pass


def is_measured(folder: Path) -> bool:
    return (folder / _DONE).exists()


def disk_bytes(inventory: Inventory, tokens: int) -> int:
    """The most that measuring puts on disk."""
    hessians = sum(2 * site[0].matrices * (site[0].shape[-1] + 1) ** 2 for site in inventory.sites().values())
    state = 4 * tokens * inventory.weights[inventory.family.embedding].shape[1]
    states = state * inventory.layers * (2 if inventory.experts else 1)
    return max(states, hessians) + (states + hessians) // inventory.layers + 3 * state  # the one replaces the other


@torch.no_grad()
def measure(model: BlockModel, windows: Tensor, seed: int, folder: Path, reporter: Reporter) -> Measurements:
    """Gather every site's statistics over token ids [windows, length]."""
    measurements = Measurements(folder)
    if is_measured(folder):
        return measurements
    layers = model.inventory.layers
    head_cost = _head_cost(model.inventory)
    with reporter.stage("Measuring", layers * (1 + _BACKWARD_COST) + head_cost) as advance:
        with model.loaded(None):
            hidden = torch.cat([model.enter(windows[part]) for part in chunks(windows)])
        if not _state(folder, "gradient").exists():
            _forward(model, hidden, folder, advance)
            with model.loaded(None):
                gradient, head = backward_head(model, hidden, seed)
            save_atomically(head, _state(folder, "head"))
            _save_gradient(folder, gradient, layers)
            advance(head_cost)
        else:
            advance(layers + head_cost)
        del hidden
        gradient = _backward(model, measurements, advance)
        with model.loaded(None):
            backward_embedding(model, windows, gradient, load_file(_state(folder, "head")), measurements)
    (folder / _DONE).touch()
    for state in folder.glob("state-*"):
        state.unlink()
    return measurements


def _forward(model: BlockModel, hidden: Tensor, folder: Path, advance: Advance) -> None:
    """Save each block's input, and turn `hidden`, in place, into the last block's output."""
    layers = model.inventory.layers
    start = max((layer for layer in range(layers) if _state(folder, layer).exists()), default=0)
    if start:
        hidden.copy_(load_file(_state(folder, start))["hidden"])
        advance(start)
    for layer in range(start, layers):
        saved = {"hidden": hidden.clone()}
        with model.loaded(layer), record_experts(model, layer, saved):
            for part in chunks(hidden):
                hidden[part] = model.run_block(layer, hidden[part])
        save_atomically(saved, _state(folder, layer))
        del saved
        release_memory()
        advance(1)


def _backward(model: BlockModel, measurements: Measurements, advance: Advance) -> Tensor:
    """Carry the saved gradient down to the first block's input."""
    folder = measurements.folder
    saved = load_file(_state(folder, "gradient"))
    gradient, remaining = saved.pop("gradient").clone(), int(saved.pop("layer"))
    advance((model.inventory.layers - remaining) * _BACKWARD_COST)
    for layer in reversed(range(remaining)):
        backward_block(model, layer, load_file(_state(folder, layer)), gradient, measurements)
        _save_gradient(folder, gradient, layer)
        _state(folder, layer).unlink()
        release_memory()
        advance(_BACKWARD_COST)
    return gradient


def _head_cost(inventory: Inventory) -> float:
    """The head's forward and backward pass, in units of a block's forward pass."""
    active = sum(
        weight.parameters * (inventory.top_k / inventory.experts if weight.stacked else 1)
        for weight in inventory.weights.values()
        if weight.layer is not None
    )
    return 2 * inventory.weights[inventory.family.embedding].parameters * inventory.layers / active


def _state(folder: Path, name: int | str) -> Path:
    return folder / f"state-{name}.safetensors"


def _save_gradient(folder: Path, gradient: Tensor, layer: int) -> None:
    save_atomically({"gradient": gradient, "layer": torch.tensor(layer)}, _state(folder, "gradient"))
