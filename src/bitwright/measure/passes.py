"""Measure the Hessians: all windows go forward through the blocks, and a sample of them goes back.

The tokens are in this order: the validation windows, the sampled windows, and the rest.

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
from bitwright.measure.forward import SavedRest, Summing, as_tensors
from bitwright.measure.head import backward_head, backward_readout
from bitwright.measure.held_out import NO_VALIDATION, ValidationShape
from bitwright.measure.hessians import Sums, tied_sums
from bitwright.measure.measurements import Measurements, lacking_stages
from bitwright.measure.ranges import head_ranges, ranges_file, recording_ranges
from bitwright.measure.sample import sampled_first
from bitwright.model.graph.settings import setting
from bitwright.model.run.blocks import BlockModel, Chunk, Routing, Stream, pack_states, unpack_states
from bitwright.model.run.examples import token_count
from bitwright.model.run.experts import Route
from bitwright.model.run.tape import ENTRY, State
from bitwright.model.weights.inventory import Inventory
from bitwright.progress import Reporter
from bitwright.store.damage import discard_damaged
from bitwright.store.scratch import Journal, Saved

#: Raise this whenever the same tokens would give other statistics, so that saved ones are not used.
METHOD = 4
OUTDATED = "The saved measurements are from another version of the method, so they are made again."

_DONE = "complete"
_STAMP = f"method-{METHOD}"
#: For one token, a block's backward pass takes about this many times as long as its forward pass.
_BACKWARD_COST = 2.0


class Beside(NamedTuple):
    """Other work to do on each block while its weights are at hand."""

    #: This is called after each block's forward pass.
    forward: Callable[[], object]
    #: This is called with the layer after each block's backward pass, once its Hessians are saved.
    backward: Callable[[int], object]


def is_measured(folder: Path) -> bool:
    """Return whether a folder holds finished measurements of this version of the method."""
    return (folder / _DONE).exists() and (folder / _STAMP).exists()


def is_outdated(folder: Path) -> bool:
    """Return whether a folder holds measurements of another version of the method."""
    return folder.is_dir() and not (folder / _STAMP).exists() and any(folder.iterdir())


def measure(
    model: BlockModel,
    windows: Windows,
    seed: int,
    folder: Path,
    reporter: Reporter,
    workers: Workers | None = None,
    *,
    validation: Tensor | None = None,
    low_disk: bool = False,
    beside: Beside | None = None,
) -> Measurements:
    """Measure the Hessians that the folder lacks, and return all the measurements.

    `validation` [windows, length] holds the tokens on which the shrinkage will be chosen.
    """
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
        passes = _Passes(model, windows, validation, seed, folder, low_disk, not workers.local)
        with passes.journal:
            _run_passes(passes, workers, min(lacking), reporter, beside)
    (folder / _DONE).touch()
    for state in [*folder.glob("state-*"), *folder.glob("chunks-*")]:
        state.unlink(missing_ok=True)
    return Measurements(folder, model)


def _clear(folder: Path, chunk_tokens: int, reporter: Reporter) -> None:
    """Remove what cannot be used: another method's files, states in other chunks, unfinished files and damaged ones."""
    if is_outdated(folder):
        reporter.notice(OUTDATED)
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
    backward_cost = _BACKWARD_COST * passes.sampled_share
    head_cost = _head_cost(model.inventory) * passes.sampled_share
    reached = _last_backward_stage(passes.folder)
    passed = passes.last_forward_stage(reached)

    def take(step: Callable[["_Passes", int], None], stage: int) -> None:
        workers.call(_take_step, passes, (step, stage), workers.owner(stage, layers))

    total_cost = layers + head_cost + (layers - max(0, lowest)) * backward_cost
    with reporter.stage("Measuring", total_cost) as advance:
        if reached is not None and passed < layers - 1:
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
        advance(head_cost + max(0, layers - reached) * backward_cost)

        for stage in reversed(range(lowest, reached)):
            take(_Passes.backward, stage)
            is_block = 0 <= stage < layers
            if beside and is_block:
                passes.journal.wait()
                beside.backward(stage)
            advance(backward_cost if is_block else 0.0)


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
        self,
        model: BlockModel,
        windows: Windows,
        validation: Tensor | None,
        seed: int,
        folder: Path,
        low_disk: bool,
        waits: bool,
    ) -> None:
        self.model = model
        self.folder = folder
        self.journal = Journal()
        self._arguments = model, windows, validation, seed, folder, low_disk, waits
        self._validation = validation
        self._validated = NO_VALIDATION if validation is None else ValidationShape.of(validation)
        #: The first `_sampled` of the windows get gradients. The others, the rest, only go forward.
        self._windows, self._sampled = sampled_first(model.inventory, windows, self._validated.tokens)
        sampled_tokens = token_count(self._windows.calibration[: self._sampled])
        #: The place of the rest among the tokens.
        self._rest = slice(self._validated.tokens + sampled_tokens, self._validated.tokens + windows.tokens)
        self._has_rest = self._sampled < len(windows.calibration)
        self.sampled_share = self._rest.start / self._rest.stop
        #: Whether a step's files must be whole when it ends, since another worker may take the next.
        self.waits = waits
        self._seed = seed
        self._low_disk = low_disk
        #: What the last step left in memory, by the stage that it is for.
        self._streams: dict[int, Stream] = {}
        self._gradients: dict[int, list[State]] = {}
        self._recorded: list[Chunk] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Passes, self._arguments

    def last_forward_stage(self, reached: int | None) -> int:
        """Return the stage after which the forward pass goes on, if the backward pass has `reached` that one."""
        layers = self.model.inventory.layers
        stage = ENTRY
        while _state_file(self.folder, stage).exists() and self._has_notes(stage):
            stage += 1
        passed = stage - 1
        # The next backward step is that of stage `reached - 1`, which reads the states of the stages before it.
        if reached is not None and passed >= reached - 2 and self._has_notes(reached - 1):
            return layers - 1
        # Of the rest, only the latest states are kept.
        if self._has_rest and not _state_file(self.folder, f"{passed}-rest").exists():
            return ENTRY - 1
        return passed

    def forward(self, stage: int) -> None:
        """Run a stage, and save its outputs, its routing and the sums of the rest."""
        model = self.model
        rest_before = _state_file(self.folder, f"{stage - 1}-rest")
        if self._has_rest and stage > ENTRY and stage not in self._streams and not rest_before.exists():
            return  # A worker took this step, and died before it could say so.
        stream = self._take_stream(stage)
        if stage == ENTRY:
            model.advance(stage, stream)
        else:
            self._forward_block(stage, stream)

        # The pass goes on from the values as they are saved, so that a resumed run computes the same.
        dtype = model.backend.precision.dtype
        of_sample: list[State] = []
        of_rest: list[State] = []
        for chunk, state in zip(stream.chunks, stream.states, strict=True):
            is_sampled = chunk.tokens.start < self._rest.start
            keys = chunk.stages[stage].gives if is_sampled else state.keys()
            outputs = {key: _narrowed(state[key], dtype) for key in sorted(keys)}
            (of_sample if is_sampled else of_rest).append(outputs)
            state.update({key: _widened(x) for key, x in outputs.items()})
        if self._has_rest:
            self.journal.save(pack_states(of_rest), _state_file(self.folder, f"{stage}-rest"))
        self.journal.save(pack_states(of_sample), _state_file(self.folder, stage))
        self.journal.remove(rest_before)
        self._streams = {stage + 1: stream}

    def _forward_block(self, stage: int, stream: Stream) -> None:
        """Advance the stream through a block, and save all but its outputs."""
        model = self.model
        rebuilds = stage in model.experts and not self._measurements().keeps_hessians(stage, self._rest.stop)
        summing = Summing(model, stage, self._rest, sums_experts=not rebuilds) if self._has_rest else None
        with recording_ranges(model, stage, stream) as ranges:
            routing = model.advance(stage, stream, runner=summing)
        self.journal.save(ranges, ranges_file(self.folder, stage))
        if routing:
            self._save_routing(routing, stage, whole=rebuilds)
            del routing
        if summing:
            self.journal.save(as_tensors(summing.sums()), _state_file(self.folder, f"{stage}-sums"))

    def through_head(self, stage: int) -> None:
        """Run the last stage, and save the head's sums and the gradient with which the backward pass starts."""
        model = self.model
        stream = self._take_stream(stage)
        model.advance(stage, stream)
        sums: Sums = {}
        if model.graph.head:
            gradients, sums = self._through_language_head(stream)
        else:
            gradients = backward_readout(model, stream, self._seed)
            self.journal.save({}, ranges_file(self.folder, stage))
        self.journal.save(sums, _state_file(self.folder, "head"))
        pairs = zip(self._sampled_chunks(), gradients, strict=True)
        self._save_gradients([{chunk.stages[stage].result or 0: gradient} for chunk, gradient in pairs], stage + 1)
        self.journal.wait()

    def _through_language_head(self, stream: Stream) -> tuple[list[Tensor], Sums]:
        """Return each sampled chunk's gradient of the head's input, and the head's sums. The stream is emptied."""
        model = self.model
        stage = model.graph.layers
        # Nothing is predicted from an image's tokens.
        image_token = -1
        if self._windows.images:
            image_token = setting(model.inventory.config, "image_token_id", "image_token_index")
        is_text = torch.ones(self._rest.stop, 1, dtype=torch.bool)
        is_text[self._validated.tokens :, 0] = self._windows.calibration.flatten() != image_token

        features = torch.cat([result.flatten(0, 1) for result in stream.results(stage)])
        stream.states.clear()
        release_memory()  # The stream's chunks have just been joined, and are free.
        self.journal.save(head_ranges(model, features[None]), ranges_file(self.folder, stage))

        chunks = self._sampled_chunks()
        lengths = [chunk.length for chunk in chunks for _ in range(chunk.windows.start, chunk.windows.stop)]
        gradient, sums = backward_head(model, features, is_text.to(model.device), lengths, self._seed)
        return [gradient[chunk.tokens].unflatten(0, (-1, chunk.length)) for chunk in chunks], sums

    def backward(self, stage: int) -> None:
        """Pass the gradients back through a stage, and save its Hessians."""
        model = self.model
        chunks = self._sampled_chunks()
        gradients = self._gradients.get(stage)
        self._streams = {}
        self._gradients = {}
        if gradients is None:
            saved = Saved(_state_file(self.folder, "gradient")).load_all(model.device)
            if int(saved.pop("stage")) <= stage:  # A worker took this step, and died before it could say so.
                return
            gradients = unpack_states(saved, len(chunks))
            del saved

        measurements = self._measurements()
        sums_file = _state_file(self.folder, f"{stage}-sums") if self._has_sums(stage) else None
        rest = SavedRest(sums_file, self._rest.start, self._rest.stop - self._rest.start)
        stream = self._load_stream([chunk.stages[stage].reads for chunk in chunks])
        routing = self._load_routing(stage)
        sums = backward_stage(model, stage, stream, routing, gradients, measurements, rest, self._validated)
        del stream, routing
        if stage == ENTRY and model.graph.head:
            self._add_head(sums)
        for input_group in list(sums):
            measurements.save(input_group, [sums.pop(input_group)])
        if stage != ENTRY:
            self._save_gradients(gradients, stage)
            self._gradients = {stage - 1: gradients}
            for name in (stage - 1, f"{stage - 1}-rest", f"{stage}-route", f"{stage}-sums"):
                self.journal.remove(_state_file(self.folder, name))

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
            windows = self._windows
            validated = [] if self._validation is None else self.model.record(self._validation)
            others = self.model.record(windows.calibration, windows.images, self._sampled, self._validated.tokens)
            self._recorded = validated + others
        return self._recorded

    def _sampled_chunks(self) -> list[Chunk]:
        return [chunk for chunk in self._chunks() if chunk.tokens.start < self._rest.start]

    def _measurements(self) -> Measurements:
        return Measurements(self.folder, self.model, self.journal, low_disk=self._low_disk)

    def _has_sums(self, stage: int) -> bool:
        """Return whether the forward pass sums the inputs of the rest in this stage."""
        return self._has_rest and 0 <= stage < self.model.inventory.layers

    def _has_notes(self, stage: int) -> bool:
        """Return whether a stage's routing and sums are saved, as far as it has any."""
        kinds = {"route": stage in self.model.experts, "sums": self._has_sums(stage)}
        return all(_state_file(self.folder, f"{stage}-{kind}").exists() for kind, has in kinds.items() if has)

    def _take_stream(self, stage: int) -> Stream:
        """Return the input of a stage's forward step, and let go of it here."""
        stream = self._streams.get(stage)
        self._streams = {}
        if stream:
            return stream
        chunks = self._chunks()
        if stage == ENTRY:
            return Stream(chunks, [{} for _ in chunks])
        states = self._load_stream([chunk.stages[stage - 1].live for chunk in self._sampled_chunks()]).states
        if self._has_rest:
            saved = Saved(_state_file(self.folder, f"{stage - 1}-rest"))
            tensors = {name: _widened(saved.load(name, device=self.model.device)) for name in saved.tensors}
            states += unpack_states(tensors, len(chunks) - len(states))
        return Stream(chunks, states)

    def _load_stream(self, wanted: list[set[int]]) -> Stream:
        """Load each sampled chunk's `wanted` variables. A variable is in the file of the stage that gave it."""
        chunks = self._sampled_chunks()
        tensors: dict[str, Tensor] = {}
        for stage in chunks[0].stages:
            names = [f"{i}.{key}" for i, chunk in enumerate(chunks) for key in chunk.stages[stage].gives & wanted[i]]
            if names:
                saved = Saved(_state_file(self.folder, stage))
                tensors |= {name: _widened(saved.load(name, device=self.model.device)) for name in names}
        return Stream(chunks, unpack_states(tensors, len(chunks)))

    def _save_routing(self, routing: Routing, stage: int, *, whole: bool) -> None:
        """Save the sampled tokens' routing. With `whole`, the route of the rest follows it."""
        sample = slice(self._rest.start)
        route = routing.route if whole else routing.route.of(sample)
        tensors = route._asdict()
        tensors["x"] = route.x.to(self.model.backend.precision.dtype)
        if routing.output is not None:
            tensors["output"] = routing.output[sample]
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


def _head_cost(inventory: Inventory) -> float:
    """Return the time of the head's forward and backward pass, in units of a block's forward pass."""
    if not inventory.graph.head:
        return 0.0
    return 2 * inventory.vocabulary * inventory.hidden * inventory.layers / inventory.active_parameters


def _state_file(folder: Path, name: int | str) -> Path:
    return folder / f"state-{name}.safetensors"


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.dtype == torch.float32 else x


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x
