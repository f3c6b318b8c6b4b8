"""Measure the Hessians: one pass forward through the blocks, and one back.

A stage is a block, the embedding (ENTRY) or what follows the last block. Each step through a stage leaves its result on
disk, so a rerun continues from it.
"""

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
from bitwright.measure.hessians import Sums, tied_sums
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

#: Raise this whenever the same tokens would give other statistics, so that saved ones are not used.
METHOD = 2

_DONE = "complete"
_STAMP = f"method-{METHOD}"
#: A block's backward pass takes about this many times as long as its forward pass.
_BACKWARD_COST = 2.5


class Beside(NamedTuple):
    """Other work to do on each block while its weights are at hand."""

    #: This is called after each block's forward pass.
    forward: Callable[[], object]
    #: This is called with the layer after each block's backward pass, once its Hessians are saved.
    backward: Callable[[int], object]


def is_measured(folder: Path) -> bool:
    """Return whether a folder holds finished measurements of this version of the method."""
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
    """Measure the Hessians that the folder lacks, and return all the measurements."""
    _clear(folder, model.backend.batches.tokens, reporter)
    lacking = lacking_stages(model.inventory, folder)
    if lacking:
        # Gradients only go down, so saved ones serve if all that is lacking lies below them.
        reached = _last_backward_stage(folder)
        resumes = reached is not None and max(lacking) < reached and _state_file(folder, "head").exists()
        if (folder / _DONE).exists() or (reached is not None and not resumes):
            reporter.notice("Some saved measurements are missing, so they are made again.")
        (folder / _DONE).unlink(missing_ok=True)
        if not resumes:
            _state_file(folder, "gradient").unlink(missing_ok=True)
        workers = workers or Workers()
        passes = _Passes(model, windows, seed, folder, low_disk, waits=not workers.local)
        with passes.journal:
            _run_passes(passes, workers, min(lacking), reporter, beside)
    (folder / _DONE).touch()
    for state in [*folder.glob("state-*"), *folder.glob("chunks-*")]:
        state.unlink(missing_ok=True)
    return Measurements(folder, model)


def _clear(folder: Path, chunk_tokens: int, reporter: Reporter) -> None:
    """Remove what cannot be used: another method's files, states in other chunks, unfinished files and damaged ones."""
    if not (folder / _STAMP).exists() and any(folder.iterdir()):
        reporter.notice("The saved measurements are from another version of the method, so they are made again.")
        unusable = list(folder.glob("*"))
    else:
        unusable = list(folder.glob("*.partial"))
    chunks_stamp = folder / f"chunks-{chunk_tokens}"
    other_stamps = [stamp for stamp in folder.glob("chunks-*") if stamp != chunks_stamp]
    if other_stamps:
        unusable += [*folder.glob("state-*"), *other_stamps]
    for file in unusable:
        file.unlink(missing_ok=True)
    (folder / _STAMP).touch()
    chunks_stamp.touch()
    discard_damaged(folder.glob("[!.]*.safetensors"), reporter)


def _run_passes(passes: "_Passes", workers: Workers, lowest: int, reporter: Reporter, beside: Beside | None) -> None:
    """Run both passes, back down to the `lowest` stage. Each step is taken by the worker that owns its layer."""
    model = passes.model
    layers = model.inventory.layers
    head_cost = _head_cost(model.inventory)
    reached = _last_backward_stage(passes.folder)
    passed = _last_forward_stage(model, passes.folder)

    def take(step: Callable[["_Passes", int], None], stage: int) -> None:
        workers.call(_take_step, passes, (step, stage), workers.owner(stage, layers))

    total_cost = layers + head_cost + (layers - max(0, lowest)) * _BACKWARD_COST
    with reporter.stage("Measuring", total_cost) as advance:
        if reached is not None:
            # The next backward step is that of stage `reached - 1`, which reads the states of the stages before it.
            if passed >= reached - 2 and _has_route(model, passes.folder, reached - 1):
                passed = layers - 1
            else:
                reporter.notice("Some saved hidden states are missing, so they are made again.")
        advance(max(0, passed + 1))
        for stage in range(passed + 1, layers):
            take(_Passes.forward, stage)
            is_block = stage != ENTRY
            if beside and is_block:
                beside.forward()
            advance(1 if is_block else 0)
        passes.journal.wait()

        if reached is None:
            take(_Passes.through_head, layers)
            reached = layers + 1
        advance(head_cost + max(0, layers - reached) * _BACKWARD_COST)

        for stage in reversed(range(lowest, reached)):
            take(_Passes.backward, stage)
            is_block = 0 <= stage < layers
            if beside and is_block:
                passes.journal.wait()
                beside.backward(stage)
            advance(_BACKWARD_COST if is_block else 0.0)


@torch.no_grad()
def _take_step(passes: "_Passes", task: tuple[Callable[["_Passes", int], None], int]) -> None:
    step, stage = task
    step(passes, stage)
    if passes.waits:
        passes.journal.wait()
    release_memory()


class _Passes:
    """The steps of both passes. Each starts from what the one before it saved, unless that is still in memory."""

    def __init__(
        self, model: BlockModel, windows: Windows, seed: int, folder: Path, low_disk: bool, waits: bool
    ) -> None:
        self.model = model
        self.folder = folder
        self.journal = Journal()
        #: Whether a step's files must be whole when it ends, since another worker may take the next.
        self.waits = waits
        self._windows = windows
        self._seed = seed
        self._low_disk = low_disk
        #: What the last step left in memory, by the stage that it is for.
        self._streams: dict[int, Stream] = {}
        self._gradients: dict[int, list[State]] = {}
        self._recorded: list[Chunk] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Passes, (self.model, self._windows, self._seed, self.folder, self._low_disk, self.waits)

    def forward(self, stage: int) -> None:
        """Run a stage, and save its outputs and its routing in the dtype of the passes."""
        dtype = self.model.backend.precision.dtype
        stream = self._take_stream(stage)
        if stage == ENTRY:
            routing = self.model.advance(stage, stream)
        else:
            with recording_ranges(self.model, stage, stream) as ranges:
                routing = self.model.advance(stage, stream)
            self.journal.save(ranges, ranges_file(self.folder, stage))
        if routing:
            self._save_routing(routing, stage)
            del routing

        # The pass goes on from the values as they are saved, so that a resumed run computes the same.
        saved: list[State] = []
        for chunk, state in zip(stream.chunks, stream.states, strict=True):
            outputs = {key: _narrowed(state[key], dtype) for key in chunk.stages[stage].gives}
            saved.append(outputs)
            state.update({key: _widened(x) for key, x in outputs.items()})
        self.journal.save(pack_states(saved), _state_file(self.folder, stage))
        self._streams = {stage + 1: stream}

    def through_head(self, stage: int) -> None:
        """Run the head forward and back, and save its sums and the gradient with which the backward pass starts."""
        model = self.model
        # Nothing is predicted from an image's tokens.
        image_token = -1
        if self._windows.images:
            image_token = setting(model.inventory.config, "image_token_id", "image_token_index")
        is_text = (self._windows.calibration != image_token).to(model.device)[..., None]

        features = model.leave(self._take_stream(stage))
        release_memory()  # The stream's chunks have just been joined, and are free.
        self.journal.save(head_ranges(model, features), ranges_file(self.folder, stage))
        gradient, sums = backward_head(model, features, is_text, self._seed)
        self.journal.save(sums, _state_file(self.folder, "head"))
        gradients = [{chunk.stages[stage].result or 0: gradient[chunk.windows]} for chunk in self._chunks()]
        self._save_gradients(gradients, stage + 1)
        self.journal.wait()

    def backward(self, stage: int) -> None:
        """Pass the gradients back through a stage, and save its Hessians."""
        model = self.model
        chunks = self._chunks()
        gradients = self._gradients.get(stage)
        self._streams = {}
        self._gradients = {}
        if gradients is None:
            saved = Saved(_state_file(self.folder, "gradient")).load_all(model.device)
            if int(saved.pop("stage")) <= stage:  # A worker took this step, and died before it could say so.
                return
            gradients = unpack_states(saved, len(chunks))
            del saved

        measurements = Measurements(self.folder, model, self.journal, low_disk=self._low_disk)
        stream = self._load_stream([chunk.stages[stage].reads for chunk in chunks])
        sums = backward_stage(model, stage, stream, self._load_routing(stage), gradients, measurements)
        del stream
        if stage == ENTRY:
            self._add_head(sums)
        for input_group in list(sums):
            measurements.save(input_group, [sums.pop(input_group)])
        if stage != ENTRY:
            self._save_gradients(gradients, stage)
            self._gradients = {stage - 1: gradients}
            self.journal.remove(_state_file(self.folder, stage - 1))
            self.journal.remove(_state_file(self.folder, f"{stage}-route"))

    def _add_head(self, sums: dict[str, Sums]) -> None:
        """Put the head's saved sums with the embedding's. They wait until now because the two may be one matrix."""
        model = self.model
        head = Saved(_state_file(self.folder, "head")).load_all()
        if model.inventory.tied:
            embedding = model.graph.embedding.removesuffix(".weight")
            sums[embedding] = tied_sums(head, sums[embedding], model.inventory.hidden)
        else:
            sums[model.graph.head.removesuffix(".weight")] = head

    def _chunks(self) -> list[Chunk]:
        if not self._recorded:
            self._recorded = self.model.record(self._windows.calibration, self._windows.images)
        return self._recorded

    def _take_stream(self, stage: int) -> Stream:
        """Return the input of a stage's forward step, and let go of it here."""
        stream = self._streams.get(stage)
        self._streams = {}
        if stream:
            return stream
        return self._load_stream([chunk.stages[stage - 1].live if stage > ENTRY else set() for chunk in self._chunks()])

    def _load_stream(self, wanted: list[set[int]]) -> Stream:
        """Load each chunk's `wanted` variables. A variable is in the file of the stage that gave it."""
        chunks = self._chunks()
        tensors: dict[str, Tensor] = {}
        for stage in chunks[0].stages:
            names = [f"{i}.{key}" for i, chunk in enumerate(chunks) for key in chunk.stages[stage].gives & wanted[i]]
            if names:
                saved = Saved(_state_file(self.folder, stage))
                tensors |= {name: _widened(saved.load(name, device=self.model.device)) for name in names}
        return Stream(chunks, unpack_states(tensors, len(chunks)))

    def _save_routing(self, routing: Routing, stage: int) -> None:
        tensors = routing.route._asdict()
        tensors["x"] = routing.route.x.to(self.model.backend.precision.dtype)
        if routing.output is not None:
            tensors["output"] = routing.output
        self.journal.save(tensors, _state_file(self.folder, f"{stage}-route"))

    def _load_routing(self, stage: int) -> Routing | None:
        if stage not in self.model.experts:
            return None
        saved = Saved(_state_file(self.folder, f"{stage}-route")).load_all(self.model.device)
        return Routing(Route(*(_widened(saved[field]) for field in Route._fields)), saved.get("output"))

    def _save_gradients(self, gradients: list[State], stage: int) -> None:
        tensors = pack_states(gradients) | {"stage": torch.tensor(stage)}
        self.journal.save(tensors, _state_file(self.folder, "gradient"))


def _last_backward_stage(folder: Path) -> int | None:
    """Return the last stage that the saved gradients have passed, or None if the backward pass has not begun."""
    file = _state_file(folder, "gradient")
    return int(Saved(file).load("stage")) if file.exists() else None


def _last_forward_stage(model: BlockModel, folder: Path) -> int:
    """Return the last stage up to which all of the forward pass is saved."""
    stage = ENTRY
    while _state_file(folder, stage).exists() and _has_route(model, folder, stage):
        stage += 1
    return stage - 1


def _has_route(model: BlockModel, folder: Path, stage: int) -> bool:
    return stage not in model.experts or _state_file(folder, f"{stage}-route").exists()


def _head_cost(inventory: Inventory) -> float:
    """Return the time of the head's forward and backward pass, in units of a block's forward pass."""
    return 2 * inventory.vocabulary * inventory.hidden * inventory.layers / inventory.active_parameters


def _state_file(folder: Path, name: int | str) -> Path:
    return folder / f"state-{name}.safetensors"


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.dtype == torch.float32 else x


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x
