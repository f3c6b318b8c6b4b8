"""Forward through the blocks, then backward. Each step leaves its result on disk, so a rerun continues from it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.backend.workers import Workers
from bitwright.calibrate.windows import Windows
from bitwright.measure.block import backward_stage
from bitwright.measure.head import backward_head
from bitwright.measure.hessians import tied_sums
from bitwright.measure.measurements import Measurements, lacking_stages
from bitwright.measure.ranges import head_ranges, ranges_file, recording_ranges
from bitwright.model.graph.settings import setting
from bitwright.model.run.blocks import BlockModel, Chunk, Routing, Stream, pack_states, unpack_states
from bitwright.model.run.experts import Route
from bitwright.model.run.tape import ENTRY, State
from bitwright.model.weights.inventory import Inventory
from bitwright.progress import Reporter
from bitwright.store.damage import discard_damaged
from bitwright.store.scratch import Journal, Saved

#: Raised whenever the same tokens would give other statistics, so that saved ones are not used.
METHOD = 2

_DONE, _STAMP = "complete", f"method-{METHOD}"
_BACKWARD_COST = 2.5  # of a block, relative to its forward pass


class Beside(NamedTuple):
    """Other work on each block, while its weights are at hand. After the backward one, its statistics are saved."""

    forward: Callable[[], object]
    backward: Callable[[int], object]


def is_measured(folder: Path) -> bool:
    return (folder / _DONE).exists() and (folder / _STAMP).exists()


def measure(
    model: BlockModel,
    windows: Windows,
    seed: int,
    folder: Path,
    reporter: Reporter,
    workers: Workers | None = None,
    *,
    low_disk: bool = False,
    beside: Beside | None = None,
) -> Measurements:
    """Gather the statistics that the folder lacks."""
    _clear(folder, model.backend.batches.tokens, reporter)
    if lacking := lacking_stages(model.inventory, folder):
        # Gradients only go down, so saved ones serve if all that is lacking lies below them.
        reached = _reached(folder)
        resumes = reached is not None and max(lacking) < reached and _state(folder, "head").exists()
        if (folder / _DONE).exists() or (reached is not None and not resumes):
            reporter.notice("Some saved measurements are missing, so they are made again.")
        (folder / _DONE).unlink(missing_ok=True)
        if not resumes:
            _state(folder, "gradient").unlink(missing_ok=True)
        workers = workers or Workers()
        passes = _Passes(model, windows, seed, folder, low_disk, waits=not workers.local)
        with passes.journal:
            _run(passes, workers, min(lacking), reporter, beside)
    (folder / _DONE).touch()
    for state in [*folder.glob("state-*"), *folder.glob("chunks-*")]:
        state.unlink(missing_ok=True)
    return Measurements(folder, model)


def _clear(folder: Path, chunk: int, reporter: Reporter) -> None:
    """Remove what cannot be used: another method's files, states in other chunks, unfinished files and damaged ones."""
    stale, chunks = not (folder / _STAMP).exists() and any(folder.iterdir()), folder / f"chunks-{chunk}"
    if stale:
        reporter.notice("The saved measurements are from another version of the method, so they are made again.")
    others = [other for other in folder.glob("chunks-*") if other != chunks]
    for leftover in [*folder.glob("*" if stale else "*.partial"), *(folder.glob("state-*") if others else ()), *others]:
        leftover.unlink(missing_ok=True)
    (folder / _STAMP).touch()
    chunks.touch()
    discard_damaged(folder.glob("[!.]*.safetensors"), reporter)


def _run(passes: "_Passes", workers: Workers, lowest: int, reporter: Reporter, beside: Beside | None) -> None:
    """Both passes, down to the `lowest` stage. Each step is taken by the worker that owns its layer."""
    model, folder = passes.model, passes.folder
    layers, head_cost = model.inventory.layers, _head_cost(model.inventory)
    reached, passed = _reached(folder), _passed(model, folder)

    def take(step: Callable[["_Passes", int], None], stage: int) -> None:
        workers.call(_take, passes, (step, stage), workers.owner(stage, layers))

    with reporter.stage("Measuring", layers + head_cost + (layers - max(0, lowest)) * _BACKWARD_COST) as advance:
        if reached is not None and passed >= reached - 2 and _has_route(model, folder, reached - 1):
            passed = layers - 1
        elif reached is not None:
            reporter.notice("Some saved hidden states are missing, so they are made again.")
        advance(max(0, passed + 1))
        for stage in range(passed + 1, layers):
            take(_Passes.forward, stage)
            if beside and stage != ENTRY:
                beside.forward()
            advance(stage != ENTRY)
        passes.journal.wait()
        if reached is None:
            take(_Passes.turn, layers)
            reached = layers + 1
        advance(head_cost + max(0, layers - reached) * _BACKWARD_COST)
        for stage in reversed(range(lowest, reached)):
            take(_Passes.backward, stage)
            if beside and 0 <= stage < layers:
                passes.journal.wait()
                beside.backward(stage)
            advance(_BACKWARD_COST * (0 <= stage < layers))


@torch.no_grad()
def _take(passes: "_Passes", task: tuple[Callable[["_Passes", int], None], int]) -> None:
    step, stage = task
    step(passes, stage)
    if passes.waits:
        passes.journal.wait()
    release_memory()


class _Passes:
    """A step starts from what the one before it saved, unless that is still here."""

    def __init__(
        self, model: BlockModel, windows: Windows, seed: int, folder: Path, low_disk: bool, waits: bool
    ) -> None:
        self.model, self._windows, self._seed, self.folder, self._low_disk = model, windows, seed, folder, low_disk
        #: Whether a step's files must be whole when it ends, since another worker may take the next.
        self.waits, self.journal = waits, Journal()
        #: By the stage that they are for.
        self._streams: dict[int, Stream] = {}
        self._gradients: dict[int, list[State]] = {}
        self._recorded: list[Chunk] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Passes, (self.model, self._windows, self._seed, self.folder, self._low_disk, self.waits)

    def forward(self, stage: int) -> None:
        """Saves what the stage gives and how it routes, in the dtype of the passes, and goes on from that."""
        stream, dtype = self._stream(stage), self.model.backend.precision.dtype
        if stage == ENTRY:
            routing = self.model.advance(stage, stream)
        else:
            with recording_ranges(self.model, stage, stream) as ranges:
                routing = self.model.advance(stage, stream)
            self.journal.save(ranges, ranges_file(self.folder, stage))
        if routing:
            output = {} if routing.output is None else {"output": routing.output}
            self.journal.save(
                routing.route._asdict() | output | {"x": routing.route.x.to(dtype)},
                _state(self.folder, f"{stage}-route"),
            )
            del routing, output
        given: list[State] = []
        for chunk, state in zip(stream.chunks, stream.states, strict=True):
            own = {key: state[key] for key in chunk.stages[stage].gives}
            given.append({key: x.to(dtype) if x.dtype == torch.float32 else x for key, x in own.items()})
            state.update({key: _widened(x) for key, x in given[-1].items()})
        self.journal.save(pack_states(given), _state(self.folder, stage))
        self._streams = {stage + 1: stream}

    def turn(self, stage: int) -> None:
        """Through the head and back. Nothing is predicted from an image's tokens."""
        model, windows = self.model, self._windows
        image_token = setting(model.inventory.config, "image_token_id", "image_token_index") if windows.images else -1
        is_text = (windows.calibration != image_token).to(model.device)[..., None]
        features = model.leave(self._stream(stage))
        release_memory()  # the stream's chunks have just been joined, and are free
        self.journal.save(head_ranges(model, features), ranges_file(self.folder, stage))
        gradient, head = backward_head(model, features, is_text, self._seed)
        self.journal.save(head, _state(self.folder, "head"))
        gradients = [{chunk.stages[stage].result or 0: gradient[chunk.windows]} for chunk in self._chunks()]
        self._save_gradients(gradients, stage + 1)
        self.journal.wait()

    def backward(self, stage: int) -> None:
        model, folder, chunks = self.model, self.folder, self._chunks()
        gradients, self._streams, self._gradients = self._gradients.get(stage), {}, {}
        if gradients is None:
            saved = Saved(_state(folder, "gradient")).load_all(model.device)
            if int(saved.pop("stage")) <= stage:  # a worker took this step, and died before it could say so
                return
            gradients = unpack_states(saved, len(chunks))
            del saved
        measurements = Measurements(folder, model, self.journal, low_disk=self._low_disk)
        stream = _load(model, folder, chunks, [chunk.stages[stage].reads for chunk in chunks])
        sums = backward_stage(model, stage, stream, _load_routing(model, folder, stage), gradients, measurements)
        del stream
        if stage == ENTRY:
            head, table = Saved(_state(folder, "head")).load_all(), model.graph.embedding.removesuffix(".weight")
            if model.inventory.tied:
                sums[table] = tied_sums(head, sums[table], model.inventory.hidden)
            else:
                sums[model.graph.head.removesuffix(".weight")] = head
        for input_group in list(sums):
            measurements.save(input_group, [sums.pop(input_group)])
        if stage != ENTRY:
            self._save_gradients(gradients, stage)
            self._gradients = {stage - 1: gradients}
            self.journal.remove(_state(folder, stage - 1))
            self.journal.remove(_state(folder, f"{stage}-route"))

    def _chunks(self) -> list[Chunk]:
        self._recorded = self._recorded or self.model.record(self._windows.calibration, self._windows.images)
        return self._recorded

    def _stream(self, stage: int) -> Stream:
        stream, self._streams, chunks = self._streams.get(stage), {}, self._chunks()
        live = [chunk.stages[stage - 1].live if stage > ENTRY else set() for chunk in chunks]
        return stream or _load(self.model, self.folder, chunks, live)

    def _save_gradients(self, gradients: list[State], stage: int) -> None:
        self.journal.save(pack_states(gradients) | {"stage": torch.tensor(stage)}, _state(self.folder, "gradient"))


def _reached(folder: Path) -> int | None:
    """The last stage that the saved gradients have passed."""
    gradient = _state(folder, "gradient")
    return int(Saved(gradient).load("stage")) if gradient.exists() else None


def _passed(model: BlockModel, folder: Path) -> int:
    """The last stage up to which all of the forward pass is saved."""
    stage = ENTRY
    while _state(folder, stage).exists() and _has_route(model, folder, stage):
        stage += 1
    return stage - 1


def _has_route(model: BlockModel, folder: Path, stage: int) -> bool:
    return stage not in model.experts or _state(folder, f"{stage}-route").exists()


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
            tensors |= {name: _widened(saved.load(name, device=model.device)) for name in names}
    return Stream(chunks, unpack_states(tensors, len(chunks)))


def _widened(saved: Tensor) -> Tensor:
    return saved.float() if saved.dtype == torch.bfloat16 else saved


def _load_routing(model: BlockModel, folder: Path, stage: int) -> Routing | None:
    if stage not in model.experts:
        return None
    saved = Saved(_state(folder, f"{stage}-route")).load_all(model.device)
    return Routing(Route(*(_widened(saved[field]) for field in Route._fields)), saved.get("output"))
