"""Forward through the blocks, then backward. Each step leaves its result on disk, so a rerun continues from it."""

from pathlib import Path

import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.calibrate.windows import Windows
from bitwright.measure.block import backward_block
from bitwright.measure.measurements import Measurements
from bitwright.measure.tables import backward_embedding, backward_head
from bitwright.model.blocks import BlockModel, Chunk, Stream
from bitwright.model.experts import Route
from bitwright.model.inventory import Inventory
from bitwright.model.settings import setting
from bitwright.progress import Advance, Reporter
from bitwright.store.scratch import Journal, Saved

_DONE = "complete"
_BACKWARD_COST = 2.5  # of a block, relative to its forward pass


def is_measured(folder: Path) -> bool:
    return (folder / _DONE).exists()


@torch.no_grad()
def measure(model: BlockModel, windows: Windows, seed: int, folder: Path, reporter: Reporter) -> Measurements:
    """Gather every site's statistics."""
    if is_measured(folder):
        return Measurements(folder, model)
    ids, layers, head_cost = windows.calibration, model.inventory.layers, _head_cost(model.inventory)
    # Nothing is predicted from an image's tokens, and they are not looked up.
    image_token = setting(model.inventory.config, "image_token_id", "image_token_index") if windows.images else -1
    is_text = (ids != image_token).to(model.device)[..., None]
    for leftover in folder.glob("*.partial"):
        leftover.unlink()
    with reporter.stage("Measuring", layers * (1 + _BACKWARD_COST) + head_cost) as advance, Journal() as journal:
        measurements, stream = Measurements(folder, model, journal), model.start(ids, windows.images)
        if _state(folder, "gradient").exists():
            advance(layers)
        else:
            _forward(model, stream, folder, journal, advance)
            gradient, head = backward_head(model, stream.hidden, is_text, seed)
            journal.save(head, _state(folder, "head"))
            _save_gradient(journal, folder, gradient, layers)
            journal.wait()
            del gradient
        advance(head_cost)
        chunks = stream.chunks
        del stream
        gradient = _backward(model, chunks, measurements, journal, advance).mul_(is_text)
        backward_embedding(model, ids, chunks, gradient, Saved(_state(folder, "head")).load_all(), measurements)
    (folder / _DONE).touch()
    for state in folder.glob("state-*"):
        state.unlink(missing_ok=True)
    return Measurements(folder, model)


def _forward(model: BlockModel, stream: Stream, folder: Path, journal: Journal, advance: Advance) -> None:
    """Save each block's input and routing, and take the stream through the last block."""
    layers = model.inventory.layers
    start = max((layer for layer in range(layers) if _state(folder, layer).exists()), default=0)
    if start:
        saved = _load_stream(model, folder, start, stream.chunks)
        stream.hidden, stream.carried = saved.hidden, saved.carried
        advance(start)
    for layer in range(start, layers):
        carried = {} if stream.carried is None else {"carried": stream.carried}
        journal.save({"hidden": stream.hidden, **carried}, _state(folder, layer))
        if route := model.advance(layer, stream):
            journal.save(route._asdict(), _state(folder, f"{layer}-route"))
        del route
        release_memory()
        advance(1)


def _backward(
    model: BlockModel, chunks: list[Chunk], measurements: Measurements, journal: Journal, advance: Advance
) -> Tensor:
    """Carry the saved gradient down to the first block's input."""
    folder = measurements.folder
    saved = Saved(_state(folder, "gradient"))
    gradient, remaining = saved.load("gradient").to(model.device), int(saved.load("layer"))
    advance((model.inventory.layers - remaining) * _BACKWARD_COST)
    for layer in reversed(range(remaining)):
        routed = _state(folder, f"{layer}-route")
        route = Route(**Saved(routed).load_all(model.device)) if layer in model.experts else None
        backward_block(model, layer, _load_stream(model, folder, layer, chunks), route, gradient, measurements)
        del route
        _save_gradient(journal, folder, gradient, layer)
        journal.remove(_state(folder, layer))
        journal.remove(routed)
        release_memory()
        advance(_BACKWARD_COST)
    return gradient


def _head_cost(inventory: Inventory) -> float:
    """The head's forward and backward pass, in units of a block's forward pass."""
    return 2 * inventory.vocabulary * inventory.hidden * inventory.layers / inventory.active_parameters


def _state(folder: Path, name: int | str) -> Path:
    return folder / f"state-{name}.safetensors"


def _load_stream(model: BlockModel, folder: Path, layer: int, chunks: list[Chunk]) -> Stream:
    return Stream(chunks=chunks, **Saved(_state(folder, layer)).load_all(model.device))


def _save_gradient(journal: Journal, folder: Path, gradient: Tensor, layer: int) -> None:
    journal.save({"gradient": gradient, "layer": torch.tensor(layer)}, _state(folder, "gradient"))
