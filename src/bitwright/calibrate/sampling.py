"""Have the model write its own calibration text, steered toward experts that would otherwise get few tokens."""

import hashlib
import itertools
import random
import tomllib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.metadata import version
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.backend.matmul import has_integer_matmul
from bitwright.backend.memory import release_memory
from bitwright.backend.precision import WIDE
from bitwright.backend.resources import PROCESS_BYTES, Capacity
from bitwright.backend.workers import Progress, Workers
from bitwright.calibrate.unfinished import UnfinishedText
from bitwright.model.graph.cache import cache_layers
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.generate import Decoder
from bitwright.model.run.resident import Form, Holding, loading_bytes, resident, resident_bytes
from bitwright.model.weights.inventory import Inventory
from bitwright.progress import Reporter
from bitwright.store.header import DTYPE_BITS
from bitwright.store.scratch import Saved
from bitwright.text.chat import Chat, ChatError
from bitwright.text.tokenizer import Tokenizer

LENGTH = 256
TEMPERATURE = 0.9
#: An expert is starved if it gets less than this fraction of an even share of the tokens.
STARVED_SHARE = 0.25
#: This share of the windows is written last, from prompts that are meant to reach starved experts.
TOP_UP_SHARE = 0.125
#: Each of those prompts has this many tokens.
SPAN = 24

#: This memory is set aside for Python and torch, and for a piece of a matrix while it is rounded.
_BASE_BYTES = 1_100_000_000
#: A storage dtype is passed over if it leaves room for fewer windows in a batch.
_LEAST_ROWS = 8
#: A batch has at most one window for this many of `BatchSizes.tokens`.
_TOKENS_PER_ROW = 8
#: One layer's cache has this many copies while it is extended, attended to or saved.
_LAYER_COPIES = 2
_TOKEN_BYTES = 64
#: Writing is impractical if more than this must be read from disk for the weights that are not in memory.
_MOST_REREAD_BYTES = 2 * 10**12


class _WritingTask(NamedTuple):
    """This task says what a model is to write, and how its weights are stored meanwhile."""

    windows: int
    length: int
    seed: int
    #: The prompts are used in turn, and start over when they run out.
    prompts: list[list[int]]
    opening: list[int]
    stops: Collection[int]
    holding: Holding
    #: The most windows that are written together.
    rows: int
    progress: Progress
    unfinished: UnfinishedText | None


def holding_for(inventory: Inventory, shape: tuple[int, int], capacity: Capacity) -> tuple[Holding, int]:
    """Choose how to store the model while it writes windows of `shape`, and how many to write together.

    This takes the fastest storage dtype that leaves room for a batch of caches. If none does, the caches take up to
    half of the room, so that the offloaded weights are read seldom. The model and its caches stay within the spare
    memory, and with their short-lived copies within all of the memory.
    """
    count, length = shape
    room = capacity.spare - _BASE_BYTES
    ceiling = max(capacity.memory, capacity.spare) - _fixed_bytes(inventory, shape)
    row, row_at_peak = _row_bytes(inventory, length)
    most_rows = min(count, capacity.batches.tokens // _TOKENS_PER_ROW)
    wide = inventory.hidden >= WIDE
    if wide and capacity.device == "cpu" and has_integer_matmul():
        forms = [Form.INTEGERS, Form.CODES4]
    else:
        forms = [Form.BFLOAT16 if wide and capacity.bfloat16 else Form.FLOAT32, Form.CODES8, Form.CODES4]
    for form in forms:
        weights = sum(resident_bytes(inventory, form))
        rows = min((room - weights) // row, (ceiling - weights) // row_at_peak)
        if rows >= min(count, _LEAST_ROWS) and weights + loading_bytes(inventory, form) <= ceiling:
            return Holding(form), min(most_rows, rows)
    _, in_float = resident_bytes(inventory, Form.CODES4)
    room -= in_float
    ceiling -= in_float
    rows = max(1, min(count, room // 2 // row, ceiling // 2 // row_at_peak))
    room = min(room - rows * row, ceiling - max(rows * row_at_peak, loading_bytes(inventory, Form.CODES4)))
    return Holding(Form.CODES4, max(0, room), max(0, capacity.host_spare - _BASE_BYTES)), rows


def writing_bytes(inventory: Inventory, shape: tuple[int, int], capacity: Capacity) -> int:
    """Return the peak of the device's memory while windows of this shape are written."""
    holding, rows = holding_for(inventory, shape, capacity)
    _, row_at_peak = _row_bytes(inventory, shape[1])
    caches = rows * row_at_peak
    loading = loading_bytes(inventory, holding.form)
    return _fixed_bytes(inventory, shape) + _weight_bytes(inventory, holding) + max(caches, loading)


def _weight_bytes(inventory: Inventory, holding: Holding) -> int:
    """Return the bytes of the model's weights on the device."""
    matrices, in_float = resident_bytes(inventory, holding.form)
    return in_float + int(min(matrices, holding.room))


def _fixed_bytes(inventory: Inventory, shape: tuple[int, int]) -> int:
    """Return the memory of the process, and of the windows' tokens with the experts that they chose."""
    choices = len(inventory.graph.experts) * inventory.top_k
    return PROCESS_BYTES + shape[0] * shape[1] * (_TOKEN_BYTES + 2 * choices)


def _row_bytes(inventory: Inventory, length: int) -> tuple[int, int]:
    """Return the bytes of one window's cache and logits: as they are held, and with the copies that a step makes."""
    layers = [2 * layer.nbytes(length) for layer in cache_layers(inventory)]
    held = sum(layers) + 16 * inventory.vocabulary
    return held, held + _LAYER_COPIES * max(layers)


def reread_bytes(inventory: Inventory, shape: tuple[int, int], capacity: Capacity) -> int:
    """Estimate the bytes that are read for the offloaded weights, which every step of every batch reads anew."""
    holding, rows = holding_for(inventory, shape, capacity)
    count, length = shape
    matrices, _ = resident_bytes(inventory, holding.form)
    offloaded = max(0.0, matrices - holding.room - holding.host_room)
    per_step = int(offloaded / holding.form.value * DTYPE_BITS[inventory.dtype] / 8)
    batches = -(-count // rows)
    return per_step * length * batches


def is_practical(inventory: Inventory, shape: tuple[int, int], capacity: Capacity, *, streamed: bool) -> bool:
    """Return whether the model can write this text without too much rereading. A streamed one may reread nothing."""
    return reread_bytes(inventory, shape, capacity) <= (0 if streamed else _MOST_REREAD_BYTES)


def write_text(
    model: BlockModel,
    tokenizer: Tokenizer,
    shape: tuple[int, int],
    seed: int,
    workers: Workers,
    reporter: Reporter,
    unfinished: UnfinishedText | None = None,
) -> Tensor:
    """Return token ids of this shape. The progress is kept in `unfinished`, and taken up from there."""
    capacity = workers.capacity()._replace(batches=model.backend.batches)
    holding, rows = holding_for(model.inventory, shape, capacity)
    prompts = list(itertools.islice(_prompts(tokenizer, seed), 4 * shape[0]))
    with reporter.stage("Writing calibration text", shape[0] * shape[1]) as advance:
        task = _WritingTask(
            windows=shape[0],
            length=shape[1],
            seed=seed,
            prompts=prompts,
            opening=tokenizer.opening,
            stops=tokenizer.stops,
            holding=holding,
            rows=rows,
            progress=Progress(advance),
            unfinished=unfinished,
        )
        return workers.call(_write, model, task)


@torch.no_grad()
def _write(model: BlockModel, task: _WritingTask) -> Tensor:
    """Write the windows on a worker. A mixture of experts writes the last ones from `starving_spans`."""
    experts = model.inventory.experts
    writer = _Writer(model, task)
    reserve = int(task.windows * TOP_UP_SHARE) if experts else 0
    with resident(model, task.holding, abreast=model.backend.slow_to_launch):
        unsteered = task.windows - reserve
        writer.write([], 0, unsteered)
        if reserve:
            spans = starving_spans(writer.windows[:unsteered], writer.chosen[:, :unsteered], experts, reserve)
            writer.write([task.opening + span for span in spans], unsteered, task.windows)
    return writer.windows


def starving_spans(windows: Tensor, chosen: Tensor, experts: int, count: int) -> list[list[int]]:
    """Return up to `count` passages, at most one from each window, that most often reached starved experts.

    `windows` is [windows, length], and `chosen` [layers, windows, length, k] holds the experts that each token chose.
    An expert's need is max(0, 1 − its tokens / (STARVED_SHARE · the mean tokens of its layer's experts)). A passage
    scores the sum of the needs of the experts that its tokens chose.
    """
    score = torch.zeros(windows.shape)
    for layer in chosen:
        seen = torch.bincount(layer.flatten().long(), minlength=experts)
        need = (1 - seen / (STARVED_SHARE * seen.float().mean())).clamp_min(0)
        score += need[layer.long()].sum(-1)
    span = min(SPAN, windows.shape[1] // 2)
    best, starts = score.unfold(1, span, 1).sum(-1).max(-1)
    ranked = best.argsort(descending=True, stable=True)[:count].tolist()
    return [windows[row, starts[row] : starts[row] + span].tolist() for row in ranked if best[row] > 0]


class _Writer:
    """This samples many windows in lockstep. A prompt is fed as forced tokens, so there is no padding and no mask.

    All that decides the next token is saved now and then, the model's cache included, so a later run gives the same.
    """

    def __init__(self, model: BlockModel, task: _WritingTask) -> None:
        self._model = model
        self._task = task
        self._generator = torch.Generator().manual_seed(task.seed)
        self.windows = torch.zeros(task.windows, task.length, dtype=torch.long)
        #: The experts that each token chose [layers, windows, length, k].
        self.chosen = torch.zeros(len(model.experts), *self.windows.shape, model.inventory.top_k, dtype=torch.int16)
        #: For each window that has been given a prompt, the tokens of it that are still to be fed.
        self._forced: list[deque[int]] = []
        self._prompts_used = 0
        self._finished_windows = 0
        self._settings = _fingerprint(model, task)
        self._saved = task.unfinished.load(self._settings) if task.unfinished else None
        if self._saved:
            self._restore(self._saved)

    def write(self, prompts: list[list[int]], first: int, stop: int) -> None:
        """Write the windows from `first` to `stop`, which open with these prompts and then with the built-in ones."""
        if len(self._forced) == first:
            self._forced += map(deque, prompts)
            self._forced += [deque(self._next_prompt()) for _ in range(first + len(prompts), stop)]
        batches = -(-(stop - first) // self._task.rows)
        size = -(-(stop - first) // batches)
        for start in range(first, stop, size):
            if start >= self._finished_windows:
                self._write_batch(slice(start, min(stop, start + size)))

    def _write_batch(self, rows: slice) -> None:
        """Sample these windows from the first position to the last. A stop token is followed by a new prompt."""
        task = self._task
        windows = self.windows[rows]
        forced = self._forced[rows]
        decoder = Decoder(self._model, task.length, TEMPERATURE, self._generator)
        inventory = self._model.inventory
        besides_caches = _fixed_bytes(inventory, (task.windows, task.length)) + _weight_bytes(inventory, task.holding)
        caches = len(windows) * _row_bytes(inventory, task.length)[0]
        release_memory(besides_caches)  # Give back what loading or the last batch has freed.
        start, sampled = self._resume_batch(decoder, windows)
        for position in range(start, task.length):
            # Attention's temporaries grow with every token, so they never fit the holes that earlier ones left.
            release_memory(besides_caches + caches)
            for row, queue in enumerate(forced):
                if queue:
                    sampled[row] = queue.popleft()
                elif sampled[row] in task.stops:
                    queue.extend(self._next_prompt())
            windows[:, position] = torch.tensor(sampled)
            sampled = decoder.step(windows[:, position, None])
            self._record_routing(rows, position)
            if position + 1 == task.length:
                self._finished_windows = rows.stop
                self._save({}, None)
            elif task.unfinished and task.unfinished.is_due():
                self._save_within_batch(decoder, position + 1, sampled)
            task.progress.advance(len(windows))

    def _record_routing(self, rows: slice, position: int) -> None:
        """Note the experts that each window's latest token chose."""
        count = rows.stop - rows.start
        for layer, experts in enumerate(self._model.experts.values()):
            latest = experts.noted.route.chosen.unflatten(0, (count, -1))[:, -1]
            self.chosen[layer, rows, position, : latest.shape[1]] = latest.cpu()

    def _save_within_batch(self, decoder: Decoder, position: int, sampled: list[int]) -> None:
        """Save the batch under way, unless the decoder's cache is of a kind that cannot be saved."""
        snapshot = decoder.snapshot()
        if snapshot:
            tensors, layout = snapshot
            self._save(tensors, {"position": position, "sampled": sampled, "cache": layout})

    def _next_prompt(self) -> list[int]:
        prompts = self._task.prompts
        self._prompts_used += 1
        return prompts[(self._prompts_used - 1) % len(prompts)]

    def _save(self, cache: dict[str, Tensor], batch: dict[str, Any] | None) -> None:
        """Save the progress. `batch` says how far the batch under way has come, and `cache` holds its cache."""
        if not self._task.unfinished:
            return
        tensors = {"windows": self.windows, "chosen": self.chosen, "generator": self._generator.get_state()}
        notes = {
            "forced": [list(queue) for queue in self._forced],
            "prompts_used": self._prompts_used,
            "finished_windows": self._finished_windows,
            "batch": batch,
        }
        self._task.unfinished.save(self._settings, tensors | cache, notes)

    def _restore(self, saved: Saved) -> None:
        notes = saved.notes()
        self.windows = saved.load("windows")
        self.chosen = saved.load("chosen")
        self._generator.set_state(saved.load("generator"))
        self._forced = [deque(tokens) for tokens in notes["forced"]]
        self._prompts_used = notes["prompts_used"]
        self._finished_windows = notes["finished_windows"]
        self._task.progress.advance(self._finished_windows * self._task.length)

    def _resume_batch(self, decoder: Decoder, windows: Tensor) -> tuple[int, list[int]]:
        """Return the position at which a batch goes on, and the tokens that were sampled for it."""
        saved = self._saved
        self._saved = None  # Only the first batch of a run can have been interrupted.
        batch = saved.notes()["batch"] if saved else None
        if not saved or not batch:
            return 0, [0] * len(windows)
        decoder.step(windows[:, :1])
        decoder.restore(batch["cache"], saved.load)
        self._generator.set_state(saved.load("generator"))  # The step above drew from the generator.
        self._task.progress.advance(batch["position"] * len(windows))
        return batch["position"], batch["sampled"]


def _fingerprint(model: BlockModel, task: _WritingTask) -> str:
    """Hash all that decides the tokens and the layout of the cache, other than the model's weights."""
    text = task.windows, task.length, task.seed, task.prompts, task.opening, sorted(task.stops)
    method = task.holding, task.rows, model.device.type, version("torch"), version("transformers")
    return hashlib.sha256(repr((text, method)).encode()).hexdigest()


def _prompts(tokenizer: Tokenizer, seed: int) -> Iterator[list[int]]:
    """Yield the built-in prompts without end. Their kinds take turns, so that even a few windows are varied."""
    kinds = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text(encoding="utf-8"))
    shuffler = random.Random(seed)
    cycles = {kind: itertools.cycle(shuffler.sample(texts, len(texts))) for kind, texts in kinds["prompts"].items()}
    opening = tokenizer.opening
    for kind in itertools.cycle(kinds["turns"]):
        text = next(cycles[kind])
        prompt = opening + tokenizer.encode(text).tolist()
        if kind == "chat" and tokenizer.can_chat:
            with suppress(ChatError):  # A template that refuses a lone question must not stop the job.
                prompt = tokenizer.encode(Chat(tokenizer.backend).ask(text)).tolist()
        yield prompt
