"""The model to be quantized: checked from its headers first, and downloaded only when its weights are needed."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import torch

from bitwright.allocate.plan import SourceRecord
from bitwright.backend.memory import collection_paused
from bitwright.backend.resources import Resources
from bitwright.errors import BitwrightError, SourceChangedError
from bitwright.formats.base import Format
from bitwright.formats.labels import Labels, inherited_terms
from bitwright.formats.read.model import Artifact, open_source
from bitwright.measure.objective import objective_of
from bitwright.model.run.blocks import BlockModel
from bitwright.model.tiny import check_tiny_model
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory, LeftOut
from bitwright.model.weights.loader import Transform, Weights
from bitwright.model.weights.rotation import ResidualRotation, heads_rotation, widest_rotation
from bitwright.model.weights.weight import Weight
from bitwright.pipeline.trial import check_runtime
from bitwright.progress import Reporter
from bitwright.store.adapter_files import ADAPTER_CONFIG, adapter_weights_file
from bitwright.store.files import LocalStore
from bitwright.store.http import HttpStore
from bitwright.store.known_files import CARD_FILE
from bitwright.store.layout import CONFIG
from bitwright.store.locate import Location
from bitwright.store.side_files import hash_side_files, left_out_notice
from bitwright.store.stream import StreamedStore
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.text.chat import prompt_format
from bitwright.text.tokenizer import Tokenizer

_SCAN_ELEMENTS = 1 << 22


def _job_transforms(inventory: Inventory, reporter: Reporter, *, rotate: bool) -> list[Transform]:
    """Return the transforms that a job applies to its model before it measures or rounds anything, in order.

    Channel scales are not among them, since they come from calibration. They are added for pricing and rounding.
    """
    if not rotate or inventory.readout:  # The latter is refused, with the other options that it cannot have.
        return []
    rotation, obstacle = widest_rotation(inventory)
    if obstacle:
        heads = "rotates the heads of values, and " if rotation.rotations else ""
        reporter.notice(
            f"This model's residual stream cannot be rotated: {obstacle}. So --rotate {heads}folds in the channel "
            "scales that calibration finds to help."
        )
    return [rotation] if rotation.rotations else []


class Source:
    """The model that a command works from: its headers, its weights, its tokenizer and what identifies it."""

    @collection_paused()
    def __init__(
        self,
        model: Location,
        reporter: Reporter,
        resources: Resources,
        no_mtp: str | None = None,
        adapter: Location | None = None,
        *,
        rotate: bool = False,
        llama_cpp: str | None = None,
    ) -> None:
        self.location = os.fspath(model)
        self.resources = resources
        self._reporter = reporter
        self.artifact = open_source(model, adapter, llama_cpp=llama_cpp)
        self.checkpoint = self.artifact.checkpoint
        #: It goes into outputs, so it holds no path and no host.
        self.name = self.checkpoint.store.public_name
        # A local folder's side files are pinned now, so that they are those that were saved with this config.
        self._side_hashes = hash_side_files(self.checkpoint) if self.checkpoint.store.is_on_disk else None
        self.inventory = take_inventory(self.artifact.config, self.artifact.tensors, no_mtp)
        self._checked = False
        #: The `record` from before and from after the weights were checked.
        self._records: dict[bool, SourceRecord] = {}
        #: Their names are part of the key of all saved work.
        self.transforms = _job_transforms(self.inventory, reporter, rotate=rotate)
        if self.checkpoint.adapter and adapter is None:
            reporter.notice(f"The LoRA adapter in {self.checkpoint.adapter.name} is merged into {self.name}.")
        for notice in self.artifact.notices:
            reporter.notice(notice)
        #: For asking how weights are stored, which needs no download.
        self.headers = Weights(self.artifact, self.inventory, transforms=self.transforms)

    def require_original(self) -> "Source":
        """Return this source, and refuse it if it is already quantized."""
        if not self.artifact.is_original:
            remedy = ", or use `bitwright convert` to repack this one"
            if self.artifact.gguf:
                remedy = ", or a GGUF of it in BF16, F16, F32 or Q8_0"
            raise BitwrightError(
                f"{self.name} is already quantized, and rounding it again would add to its loss. Name the original "
                f"model{remedy}."
            )
        return self

    @cached_property
    def local(self) -> Artifact:
        """The model with its weights at hand: downloaded, or read through `stream`."""
        return self.artifact.through(self.stream) if self.stream else self.artifact.on_disk()

    @cached_property
    def stream(self) -> StreamedStore | None:
        """The store that reads the weights without downloading them whole, where they are read so.

        They are for a URL and, under a limit on the disk, for a Hub model that is not in its cache.
        """
        files = self.artifact.weight_files
        limited = self.resources.max_disk is not None and files.store.downloads(files.shards)
        return StreamedStore(files) if files.shards and (type(files.store) is HttpStore or limited) else None

    @property
    def downloads(self) -> dict[Path, int]:
        """The bytes that `local` would download, and where it would put them."""
        return {} if self.stream else self.artifact.store.downloads(self.artifact.weight_files.shards)

    @property
    def remote_weights(self) -> Weights:
        """The weights for a look at a few rows, which is no reason to download the rest."""
        return self.headers if self.downloads else self.weights

    @cached_property
    def weights(self) -> Weights:
        """The weights that a job measures and rounds, with its transforms applied."""
        return Weights(self.local, self.inventory, self.resources.backend, self.transforms)

    @property
    def untransformed_weights(self) -> Weights:
        """The weights as the model has them, with only its adapter merged in."""
        return self.weights.untransformed()

    @property
    def rotated_tensors(self) -> Collection[str]:
        """The names of the stored tensors that the rotation changes."""
        rotation = self.headers.find(ResidualRotation)
        return rotation.rotations.keys() if rotation else ()

    @property
    def has_rotated_stream(self) -> bool:
        """Whether `--rotate` reaches the residual stream."""
        rotation = self.headers.find(ResidualRotation)
        return bool(rotation and rotation.has_stream)

    def rotated_weights(self) -> Iterator[Weights]:
        """Yield the weights in each way that `--rotate` may have rotated them, with or without `--drop-mtp`."""
        without_mtp = take_inventory(self.artifact.config, self.artifact.tensors, "dropped")
        for rotation in (widest_rotation(without_mtp)[0], heads_rotation(self.inventory)):
            yield self.untransformed_weights.then(rotation)

    @cached_property
    def model(self) -> BlockModel:
        """The model that runs `weights` a block at a time."""
        return BlockModel(self.weights)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, which needs no download of the weights."""
        return Tokenizer(self.checkpoint.on_disk(weights=False), self.inventory)

    @property
    def record(self) -> SourceRecord:
        """What identifies this model. Weight files are hashed only for a job that reads them, or by their server."""
        if self._checked not in self._records:
            self._records[self._checked] = self._make_record()
        return self._records[self._checked]

    def _make_record(self) -> SourceRecord:
        store = (self.local if self._checked else self.artifact).store
        hashes: dict[str, str | None] = {CONFIG: self.checkpoint.receipts[CONFIG][1]}
        shards = self.artifact.weight_files.shards
        if self._checked:
            size = sum(shard.size for shard in shards.values())
            with self._reporter.stage("Hashing the source", size) as advance, ThreadPoolExecutor(store.readers) as pool:
                for file, digest in zip(shards, pool.map(store.sha256, shards), strict=True):
                    hashes[file] = digest
                    advance(shards[file].size)
        else:
            hashes |= {file: None if isinstance(store, LocalStore) else store.sha256(file) for file in shards}
        if adapter := self.checkpoint.adapter:
            hashes |= {file: adapter.sha256(file) for file in (ADAPTER_CONFIG, adapter_weights_file(adapter))}
        return SourceRecord(
            name=self.name,
            revision=store.revision,
            model_type=self.inventory.graph.model_type,
            parameters=self.inventory.parameters,
            sha256=hashes,
            adapter=adapter.public_name if adapter else None,
            task=self.inventory.task,
        )

    @cached_property
    def side_file_hashes(self) -> dict[str, str]:
        """The SHA-256 of everything besides config.json and the weights that shapes an output, by name.

        An adapter's files are listed under `adapter/`. Of the card, only the terms that an output inherits are hashed.
        """
        hashes = self._side_hashes or hash_side_files(self.checkpoint.on_disk(weights=False))
        if terms := inherited_terms(self.checkpoint):
            hashes = hashes | {CARD_FILE: hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()}
        return dict(sorted(hashes.items()))

    def check_unchanged(self) -> None:
        """Raise `SourceChangedError` if the model or its adapter is no longer what this job has read.

        Each read of a local file is checked anyway. This also covers what is not read again, and asks a server.
        """
        for store in (self.stream or self.artifact.store, self.checkpoint.adapter):
            if store:
                store.check_unchanged()
        if self._side_hashes is not None:
            changed = hash_side_files(self.checkpoint).items() ^ self._side_hashes.items()
            if changed:
                raise SourceChangedError.of(f"{min(changed)[0]} of {self.name}")

    def labelled(self, labels: Labels) -> Labels:
        """Return the labels of an output, completed from this model."""
        prompt = None
        with suppress(BitwrightError):  # The step that needs the tokenizer says what is wrong with it.
            prompt = None if self.inventory.readout else prompt_format(self.tokenizer.backend)
        return labels.completed(self.artifact, prompt)

    def name_left_out_files(self) -> None:
        """Tell the user which of the files beside the model an output will not get."""
        if notice := left_out_notice(self.checkpoint):
            self._reporter.notice(notice)

    def move_to(self, resources: Resources) -> None:
        """Use other resources from now on. Call this before any work is done with the source."""
        self.resources = resources
        for bound in ("weights", "model"):
            vars(self).pop(bound, None)

    def identified(self) -> "Source":
        """Return this source, whose `record` hashes the weight files from now on."""
        self._checked = True
        return self

    def close(self) -> None:
        """Stop reading ahead."""
        if "local" in vars(self):
            self.local.store.stop_prefetching()

    def check_model(self, target: Format) -> tuple[Format, list[str]]:
        """Refuse a model that we or the format's runtime would get wrong. The trial writes temporary files.

        Returns:
            The format once it has seen the model's values, and notices of lesser findings.
        """
        self.name_left_out_files()
        check_tiny_model(self.inventory.config)
        objective_of(self.model.weights)  # This reads any dense layers, and refuses damaged ones.
        target, notices = target.check_source(self.model.weights, lambda: self.tokenizer)
        return target, [*notices, *check_runtime(target)]

    def check_values(self, target: Format, work: Path) -> None:
        """Read every weight once, so that a bad one stops the job now and not hours in."""
        adapter = self.checkpoint.adapter
        adapter_hash = adapter and adapter.sha256(adapter_weights_file(adapter))
        key = hashlib.sha256(repr((target.name, target.options, adapter_hash)).encode()).hexdigest()[:20]
        stamp = self.stream and self.stream.folder_in(work) / f"checked-{key}"
        if not (stamp and stamp.exists()):
            self._scan(target)
            self._check_tie()
        self._checked = True
        if self.stream:  # Its last bytes must be read before the server is asked whether it kept to one version.
            for file in self.stream.sizes:
                self.stream.sha256(file)
        self.check_unchanged()
        if stamp:
            stamp.touch()

    def _scan(self, target: Format) -> None:
        """Check each weight's range, in the order of the files, so that a streamed file is hashed by the same read."""
        weights = self.weights

        def place(weight: Weight) -> tuple[str, int]:
            origin = next(iter(self.artifact.entries[weight.sources[0]].origins), "")
            info = self.artifact.weight_files.tensors.get(origin)
            return (info.file, info.start) if info else ("", 0)

        with self._reporter.stage("Checking the weights", self.inventory.parameters) as advance:
            for weight in sorted(self.inventory.weights.values(), key=place):
                float_dtype = TORCH_DTYPES[target.float_dtype(weight)]
                scale_dtype = target.scale_dtype if target.rounds(weight) else torch.float32
                if float_dtype.is_floating_point and weight.parameters:
                    limit = min(torch.finfo(float_dtype).max, torch.finfo(scale_dtype).max)
                    for run in weight.runs(_SCAN_ELEMENTS):
                        values = weights.upload(weight, run).float()
                        low, high = values.aminmax() if values.is_cpu else (values.amin(), values.amax())
                        name = weight.sources[run.start if len(weight.sources) > 1 else 0]
                        _check_range(name, float(low), float(high), limit)
                advance(weight.parameters)

    def check_same(self, planned: SourceRecord) -> None:
        """Refuse to follow a plan on other files than those it was made for."""
        if planned.adapter and planned.sha256 and not self.checkpoint.adapter:
            raise BitwrightError(f"The plan was made with the adapter {planned.adapter}. Give it with --adapter.")
        for file, digest in planned.sha256.items():
            if digest is not None and self.record.sha256.get(file) != digest:
                raise BitwrightError(
                    f"The plan was made for {planned.name}, and {self.name} has another {file}. Make a new plan, or, "
                    'to use these schemes all the same, empty the plan\'s "source.sha256".'
                )

    def _check_tie(self) -> None:
        """Refuse a stored head that differs from the embedding which the config ties it to."""
        graph = self.inventory.graph
        stored = self.local
        head = next((name for name, reason in self.inventory.left_out.items() if reason is LeftOut.TIED), None)
        embedding = self.inventory.weights[graph.embedding]
        if head and not stored.load(head).equal(self.untransformed_weights.load(embedding)):
            raise BitwrightError(
                f"config.json ties {graph.head} to the embedding, but their values differ. "
                "Set tie_word_embeddings to false, or remove the stale tensor."
            )


@contextmanager
def open_decoded(
    location: Location, reporter: Reporter, resources: Resources, no_mtp: str | None, llama_cpp: Location | None
) -> Iterator[Source]:
    """Open a model for a command that only decodes it."""
    checkout = None if llama_cpp is None else str(llama_cpp)
    source = Source(location, reporter, resources, no_mtp, llama_cpp=checkout)
    try:
        yield source
    finally:
        source.artifact.close()


def _check_range(name: str, low: float, high: float, limit: float) -> None:
    if not -torch.inf < low <= high < torch.inf:
        raise BitwrightError(f"{name} (or an expert beside it) holds NaN or infinity. Fetch or export the model again.")
    if max(-low, high) > min(limit, 1e15):  # The solver squares weights in float32.
        raise BitwrightError(
            f"{name} holds {max(-low, high):.3g}, which overflows the output's floats or scales. "
            "Repair that tensor, or write the model from bfloat16 as mlx or compressed-tensors."
        )
