"""The model to be quantized: checked from its headers first, and downloaded only when its weights are needed."""

import hashlib
import json
from functools import cached_property

import torch

from bitwright.allocate.plan import SourceRecord
from bitwright.checkpoint.layout import CONFIG, Checkpoint, read_checkpoint
from bitwright.checkpoint.locate import Location
from bitwright.checkpoint.tensors import StoredTensors
from bitwright.errors import BitwrightError
from bitwright.families.inventory import take_inventory
from bitwright.formats.registry import is_float
from bitwright.progress import Reporter
from bitwright.runner.model import BlockModel
from bitwright.runner.tokenizer import Tokenizer
from bitwright.runner.weights import Weights

_SCAN_ELEMENTS = 1 << 22


class Source:
    def __init__(self, model: Location, reporter: Reporter) -> None:
        self.checkpoint = read_checkpoint(model).require_complete()
        self.name = self.checkpoint.store.name
        self._reporter = reporter
        if not is_float(self.checkpoint):
            raise BitwrightError(
                f"{self.name} is already quantized, and rounding it again would add to its loss. "
                "Name the original model, in bfloat16, float16 or float32."
            )
        self.inventory = take_inventory(self.checkpoint.config, self.checkpoint.tensors)

    @cached_property
    def local(self) -> Checkpoint:
        return self.checkpoint.on_disk()

    @cached_property
    def weights(self) -> Weights:
        return Weights(StoredTensors(self.local), self.inventory)

    @cached_property
    def model(self) -> BlockModel:
        return BlockModel(self.weights)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.on_disk(weights=False), self.inventory)

    @cached_property
    def record(self) -> SourceRecord:
        """What identifies this model. Its weight files are hashed here if they have been opened or are local."""
        store = self.__dict__.get("local", self.checkpoint).store
        hashes: dict[str, str | None] = {CONFIG: self.checkpoint.receipts[CONFIG][1]}
        shards = self.checkpoint.shards
        with self._reporter.stage("Hashing the source", sum(shard.size for shard in shards.values())) as advance:
            for file, shard in shards.items():
                hashes[file] = store.sha256(file)
                advance(shard.size)
        return SourceRecord(
            name=self.name,
            revision=store.revision,
            model_type=self.inventory.family.model_type,
            parameters=self.inventory.parameters,
            sha256=hashes,
        )

    def key(self, *settings: object) -> str:
        """A name for saved work that depends on this model and these settings, and on nothing else."""
        return hashlib.sha256(json.dumps([self.record.sha256, *settings]).encode()).hexdigest()[:20]

    def check_values(self, scale_dtype: torch.dtype) -> None:
        """Build the model and read every weight once, so that a bad one stops the job now and not hours in."""
        weights = self.model.weights
        with self._reporter.stage("Checking the weights", self.inventory.parameters) as advance:
            for weight in self.inventory.weights.values():
                limit = torch.finfo(scale_dtype if weight.quantizable else torch.float32).max
                step = max(1, _SCAN_ELEMENTS * weight.shape[0] // weight.parameters)
                for first in range(0, weight.shape[0], step):
                    low, high = weights.load(weight, slice(first, first + step)).float().aminmax()
                    _check_range(
                        weight.sources[first if len(weight.sources) > 1 else 0], float(low), float(high), limit
                    )
                advance(weight.parameters)
        self._check_tie()

    def check_same(self, planned: SourceRecord) -> None:
        """Refuse to carry out a plan on other files than those it was made for."""
        for file, digest in planned.sha256.items():
            if digest is not None and self.record.sha256.get(file) != digest:
                raise BitwrightError(
                    f"The plan was made for {planned.name}, and {self.name} has another {file}. Make a new plan, or, "
                    'to use these schemes all the same, empty the plan\'s "source.sha256".'
                )

    def _check_tie(self) -> None:
        family, stored = self.inventory.family, self.weights.source
        if family.head in self.inventory.left_out and not stored.load(family.head).equal(stored.load(family.embedding)):
            raise BitwrightError(
                f"config.json ties {family.head} to the embedding, but their values differ. "
                "Set tie_word_embeddings to false, or remove the stale tensor."
            )


def _check_range(name: str, low: float, high: float, limit: float) -> None:
    if not -torch.inf < low <= high < torch.inf:
        raise BitwrightError(f"{name} (or an expert beside it) holds NaN or infinity. Fetch or export the model again.")
    if max(-low, high) > min(limit, 1e15):  # the solver squares weights in float32
        raise BitwrightError(
            f"{name} holds {max(-low, high):.3g}, which overflows this model's scales. "
            "Save the whole model in bfloat16, or repair that tensor."
        )
