"""Forward through the blocks, then backward. Each step leaves its result on disk, so a rerun continues from it."""

from pathlib import Path

import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.calibrate.windows import Windows
from bitwright.measure.block import backward_stage
from bitwright.measure.head import backward_head, tied_sums
from bitwright.measure.measurements import Measurements, lacking_stages
from bitwright.model.blocks import BlockModel, Chunk, Routing, Stream, pack_states, unpack_states
from bitwright.model.experts import Route
from bitwright.model.inventory import Inventory
from bitwright.model.settings import setting
from bitwright.model.tape import ENTRY, State
from bitwright.progress import Advance, Reporter
from bitwright.store.damage import discard_damaged
from bitwright.store.scratch import Journal, Saved

#: Raised whenever the same tokens would give other statistics, so that saved ones are not used.
METHOD = 2

_DONE, _STAMP = "complete", f"method-{METHOD}"
_BACKWARD_COST = 2.5  # of a block, relative to its forward pass


def is_measured(folder: Path) -> bool:
    return (folder / _DONE).exists() and (folder / _STAMP).exists()


@torch.no_grad()
def measure(model: BlockModel, windows: Windows, seed: int, folder: Path, reporter: Reporter) -> Measurements:
    """Gather the statistics that the folder lacks."""
    _clear(folder, reporter)
    if lacking := lacking_stages(model.inventory, folder):
        # Gradients only go down, so saved ones serve if all that is lacking lies below them.
        gradient = _state(folder, "gradient")
        reached = int(Saved(gradient).load("stage")) if gradient.exists() else None
        resumes = reached is not None and max(lacking) < reached and _state(folder, "head").exists()
        if (folder / _DONE).exists() or (reached is not None and not resumes):
            reporter.notice("Some saved measurements are missing, so they are made again.")
        (folder / _DONE).unlink(missing_ok=True)
        _run(model, windows, seed, folder, reached if resumes else None, min(lacking), reporter)
    (folder / _DONE).touch()
    for state in folder.glob("state-*"):
        state.unlink(missing_ok=True)
    return Measurements(folder, model)


def _clear(folder: Path, reporter: Reporter) -> None:
    """Remove what cannot be used: another method's files, unfinished ones and damaged ones."""
    stale = not (folder / _STAMP).exists() and any(folder.iterdir())
    if stale:
        reporter.notice("The saved measurements are from another version of the method, so they are made again.")
    for leftover in folder.glob("*" if stale else "*.partial"):
        leftover.unlink()
    (folder / _STAMP).touch()
    discard_damaged(folder.glob("[!.]*.safetensors"), reporter)


def _run(
    model: BlockModel, windows: Windows, seed: int, folder: Path, reached: int | None, lowest: int, reporter: Reporter
) -> None:
    """Both passes, down to the `lowest` stage. The backward one may have `reached` some stage already."""
    ids, layers, head_cost = windows.calibration, model.inventory.layers, _head_cost(model.inventory)
    # Nothing is predicted from an image's tokens.
    image_token = setting(model.inventory.config, "image_token_id", "image_token_index") if windows.images else -1
    is_text = (ids != image_token).to(model.device)[..., None]
    total = layers + head_cost + (layers - max(0, lowest)) * _BACKWARD_COST
    with reporter.stage("Measuring", total) as advance, Journal() as journal:
        measurements, chunks = Measurements(folder, model, journal), model.record(ids, windows.images)
        if reached is None:
            features = model.leave(_forward(model, chunks, folder, journal, advance))
            gradient, head = backward_head(model, features, is_text, seed)
            journal.save(head, _state(folder, "head"))
            gradients = [{chunk.stages[layers].result or 0: gradient[chunk.windows]} for chunk in chunks]
            _save_gradients(journal, folder, gradients, layers + 1)
            journal.wait()
            del features, gradient, gradients
        elif _passed(model, folder) < reached - 2 or not _has_route(model, folder, reached - 1):
            reporter.notice("Some saved hidden states are missing, so they are made again.")
            _forward(model, chunks, folder, journal, advance)
        else:
            advance(layers)
        advance(head_cost)
        _backward(model, chunks, measurements, journal, lowest, advance)


def _passed(model: BlockModel, folder: Path) -> int:
    """The last stage up to which all of the forward pass is saved."""
    stage = ENTRY
    while _state(folder, stage).exists() and _has_route(model, folder, stage):
        stage += 1
    return stage - 1


def _has_route(model: BlockModel, folder: Path, stage: int) -> bool:
    return stage not in model.experts or _state(folder, f"{stage}-route").exists()


def _forward(model: BlockModel, chunks: list[Chunk], folder: Path, journal: Journal, advance: Advance) -> Stream:
    """Take the windows through the last block, saving what each stage gives and how it routes."""
    layers, done = model.inventory.layers, _passed(model, folder)
    stream = _load(model, folder, chunks, [chunk.stages[done].live if done >= ENTRY else set() for chunk in chunks])
    advance(max(0, done + 1))
    for stage in range(done + 1, layers):
        if routing := model.advance(stage, stream):
            output = {} if routing.output is None else {"output": routing.output}
            journal.save(routing.route._asdict() | output, _state(folder, f"{stage}-route"))
            del routing, output
        each = zip(chunks, stream.states, strict=True)
        given = pack_states([{key: state[key] for key in chunk.stages[stage].gives} for chunk, state in each])
        journal.save(given, _state(folder, stage))
        del given
        release_memory()
        advance(stage != ENTRY)
    journal.wait()
    return stream


def _backward(
    model: BlockModel, chunks: list[Chunk], measurements: Measurements, journal: Journal, lowest: int, advance: Advance
) -> None:
    """Carry the saved gradients down to the `lowest` stage."""
    folder, graph = measurements.folder, model.graph
    saved = Saved(_state(folder, "gradient")).load_all(model.device)
    done, gradients = int(saved.pop("stage")), unpack_states(saved, len(chunks))
    del saved
    advance(max(0, graph.layers - done) * _BACKWARD_COST)
    for stage in reversed(range(lowest, done)):
        stream = _load(model, folder, chunks, [chunk.stages[stage].reads for chunk in chunks])
        sums = backward_stage(model, stage, stream, _load_routing(model, folder, stage), gradients, measurements)
        del stream
        if stage == ENTRY:
            head, table = Saved(_state(folder, "head")).load_all(), graph.embedding.removesuffix(".weight")
            if model.inventory.tied:
                sums[table] = tied_sums(head, sums[table], model.inventory.hidden)
            else:
                sums[graph.head.removesuffix(".weight")] = head
        for site in list(sums):
            measurements.save(site, [sums.pop(site)])
        if stage != ENTRY:
            _save_gradients(journal, folder, gradients, stage)
            journal.remove(_state(folder, stage - 1))
            journal.remove(_state(folder, f"{stage}-route"))
        release_memory()
        advance(_BACKWARD_COST * (0 <= stage < graph.layers))


def _head_cost(inventory: Inventory) -> float:
    """The head's forward and backward pass, in units of a block's forward pass."""
    return 2 * inventory.vocabulary * inventory.hidden * inventory.layers / inventory.active_parameters


def _state(folder: Path, name: int | str) -> Path:
    return folder / f"state-{name}.safetensors"


def _load(model: BlockModel, folder: Path, chunks: list[Chunk], wanted: list[set[int]]) -> Stream:
    """Each variable is in the file of the stage that gave it."""
    tensors: dict[str, Tensor] = {}
    for stage in chunks[0].stages:
        if names := [f"{i}.{key}" for i, chunk in enumerate(chunks) for key in chunk.stages[stage].gives & wanted[i]]:
            saved = Saved(_state(folder, stage))
            tensors |= {name: saved.load(name).to(model.device) for name in names}
    return Stream(chunks, unpack_states(tensors, len(chunks)))


def _load_routing(model: BlockModel, folder: Path, stage: int) -> Routing | None:
    if stage not in model.experts:
        return None
    saved = Saved(_state(folder, f"{stage}-route")).load_all(model.device)
    return Routing(Route(*(saved[field] for field in Route._fields)), saved.get("output"))


def _save_gradients(journal: Journal, folder: Path, gradients: list[State], stage: int) -> None:
    journal.save(pack_states(gradients) | {"stage": torch.tensor(stage)}, _state(folder, "gradient"))
