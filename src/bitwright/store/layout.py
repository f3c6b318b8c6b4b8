"""Find what a checkpoint consists of, from its config, its index and its shards' headers."""

import hashlib
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bitwright.errors import BitwrightError, UnreachableError
from bitwright.store.adapter_files import ADAPTER_CONFIG, MLX_WEIGHTS, PEFT_WEIGHTS, is_adapter_weights
from bitwright.store.files import Store, is_inside
from bitwright.store.header import DamagedError, TensorInfo, header_length, parse_header
from bitwright.store.known_files import MODULES, SETTINGS_FILES, TEMPLATE_FOLDER, is_known
from bitwright.store.locate import Location, open_store
from bitwright.store.privacy import files_named_in
from bitwright.textfiles import parse_json, parse_json_object

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
CONCURRENT_READS = 16
MAX_SHARDS = 10_000
MAX_TENSORS = 2_000_000

_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
TOKENIZERS = ("tokenizer.json", *_SENTENCEPIECE, "vocab.json", "vocab.txt", "tiktoken.model", "tekken.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_FILES = (ADAPTER_CONFIG, PEFT_WEIGHTS, MLX_WEIGHTS)
# Transformers does not load these second copies of the weights: Mistral's own layout, and variants such as fp16.
_SECOND_COPY = re.compile(r"consolidated|model\.(?!safetensors)\w+[-.]")
# These describe the source's weights, and would be wrong beside other weights even if a config named them.
_ABOUT_WEIGHTS = re.compile(r"config\.json$|.*\.index\.|.*quant|adapter_|bitwright_|jang_config|hadamard")


class Shard(NamedTuple):
    """A shard is one safetensors file. `expected_size` is the least size that its header implies."""

    size: int
    expected_size: int
    header_length: int = 0
    header_sha256: str = ""
    tensors: Mapping[str, TensorInfo] = {}
    #: Where the hashed header begins. A safetensors file has the header's length before it.
    header_start: int = 8

    @property
    def truncated(self) -> bool:
        """Return whether the file ends before its header or its tensors do."""
        return self.size < self.expected_size


@dataclass(frozen=True)
class Checkpoint:
    """This is a checkpoint as it was found, which may be incomplete. `require_complete` refuses one that is."""

    store: Store
    config: dict[str, Any]
    #: The index may be stale, and name other files than `shards`.
    index: dict[str, Any] | None
    shards: dict[str, Shard]
    missing_shards: list[str]
    tensors: dict[str, TensorInfo]
    #: The size and SHA-256 of each small file that was read.
    receipts: dict[str, tuple[int, str]]
    #: The files of a LoRA adapter that is merged into the weights.
    adapter: Store | None = None

    @classmethod
    def of_side_files(cls, store: Store) -> "Checkpoint":
        """Return a checkpoint on disk that has only a folder's side files, such as its tokenizer."""
        bare = cls(store, config={}, index=None, shards={}, missing_shards=[], tensors={}, receipts={})
        return bare._with_on_disk([])

    @property
    def nbytes(self) -> int:
        """Return the size of all the tensors, without the headers."""
        return sum(info.nbytes for info in self.tensors.values())

    @property
    def has_tokenizer(self) -> bool:
        """Return whether the model's folder or its adapter's has a vocabulary."""
        return any(store.exists(file) for store in (self.store, self.adapter) if store for file in TOKENIZERS)

    def require_complete(self) -> "Checkpoint":
        """Return this checkpoint, or refuse it if a shard is missing or cut short, or a tensor repeats."""
        remedy = "The download is unfinished: fetch the model again."
        if self.missing_shards:
            raise BitwrightError(f"{self.store.name} lacks {self.missing_shards[0]}, which its index lists. {remedy}")
        for file, shard in self.shards.items():
            if shard.truncated:
                raise BitwrightError(
                    f"{self.store.locate(file)} has {shard.size:,} of at least {shard.expected_size:,} bytes. {remedy}"
                )
        if repeated := self.repeated_tensors():
            raise BitwrightError(f"{repeated[0]} is in two shards of {self.store.name}. Remove the stale shard.")
        return self

    def repeated_tensors(self) -> list[str]:
        """Return the names of the tensors that a later shard holds again."""
        repeated = []
        for file, shard in self.shards.items():
            repeated += [name for name in shard.tensors if self.tensors[name].file != file]
        return repeated

    def surplus_shards(self) -> list[str]:
        """Return the files that are named like the model's weights, but are not among those read."""
        return [file for file in _weight_files(self.store) if file.startswith("model") and file not in self.shards]

    def side_object(self, file: str) -> dict[str, Any] | None:
        """Return the object in a JSON file beside the config, or None if there is no such file."""
        return _read_object(self.store, file, self.receipts) if self.store.exists(file) else None

    def side_files(self) -> list[str]:
        """Return the tokenizer, template, processor and licence files, which go into an output with the weights.

        Those in subfolders, and those that only a config names, are found once the checkpoint is `on_disk`.
        """
        store = self.store
        files = [file for file in store.listing() or () if is_known(file)]
        if store.is_on_disk:
            templates = Path(store.locate(TEMPLATE_FOLDER)).glob("*.jinja")
            files += sorted(f"{TEMPLATE_FOLDER}/{path.name}" for path in templates)
            files += filter(store.holds, self._files_in_configs())
        return list(dict.fromkeys(files))

    def _files_in_configs(self) -> list[str]:
        """Return what the configs seem to name as files, whether or not there are such files."""
        named = set(files_named_in(self.config, in_subfolders=False))
        for file in filter(self.store.exists, SETTINGS_FILES):
            data = self.store.read(file) or b""
            with suppress(BitwrightError):  # The step that needs a broken config says what is wrong with it.
                named.update(files_named_in(parse_json_object(data, file)))
        return sorted(file for file in named if not _ABOUT_WEIGHTS.match(file)) + self.files_of_stages()

    def files_of_stages(self) -> list[str]:
        """Return the files that each stage of Sentence Transformers may have in its folder, such as its pooling."""
        stages = None
        if self.store.exists(MODULES):
            data = self.store.read(MODULES) or b""
            with suppress(BitwrightError):
                stages = parse_json(data, MODULES)
        files = []
        for stage in stages if isinstance(stages, list) else ():
            folder = stage.get("path") if isinstance(stage, dict) else None
            if isinstance(folder, str) and folder not in ("", ".") and is_inside(folder):
                has_weights = str(stage.get("type")).endswith("Dense")
                files += [f"{folder}/{file}" for file in ((CONFIG, SINGLE) if has_weights else (CONFIG,))]
        return files

    def on_disk(self, *, weights: bool = True) -> "Checkpoint":
        """Return the same checkpoint in a local folder, and download what is not there yet."""
        return self._with_on_disk([CONFIG, *self.receipts, *(self.shards if weights else ())])

    def _with_on_disk(self, files: list[str]) -> "Checkpoint":
        """Fetch these files and the side files, and then those that the configs among them name."""
        local = replace(self, store=self.store.on_disk([*files, *self.side_files()]))
        if local.store is not self.store:
            named = local._files_in_configs()
            if named:
                self.store.on_disk(named)
        return local


def read_checkpoint(model: Location) -> Checkpoint:
    """Read a checkpoint's config, index and headers, and none of its weights."""
    return read_checkpoint_in(open_store(model))


def read_checkpoint_in(store: Store) -> Checkpoint:
    """Read the config, index and headers in a store that is open already."""
    receipts: dict[str, tuple[int, str]] = {}
    config = _read_object(store, CONFIG, receipts)
    if config is None:
        raise BitwrightError(_no_config(store))
    # The key is taken out, since an output that inherited it would name a file that it does not have.
    named = config.pop("transformers_weights", None)
    files, index = _choose_files(store, named, receipts)
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        found = list(pool.map(partial(_read_shard, store), files))
    shards = {file: shard for file, shard in zip(files, found, strict=True) if shard}
    if not shards and index is None:
        raise BitwrightError(_no_weights(store))
    tensors = {name: info for shard in shards.values() for name, info in shard.tensors.items()}
    if len(tensors) > MAX_TENSORS:
        raise BitwrightError(f"{store.name} has over {MAX_TENSORS:,} tensors. Check that it is genuine.")
    missing_shards = [file for file in files if file not in shards]
    return Checkpoint(store, config, index, shards, missing_shards, tensors, receipts)


def _read_object(store: Store, file: str, receipts: dict[str, tuple[int, str]]) -> dict[str, Any] | None:
    """Return the object in a JSON file, or None if it is absent, and add the file to `receipts`."""
    data = store.read(file)
    if data is None:
        return None
    receipts[file] = len(data), hashlib.sha256(data).hexdigest()
    return parse_json_object(data, store.locate(file))


def _choose_files(
    store: Store, named: Any, receipts: dict[str, tuple[int, str]]
) -> tuple[list[str], dict[str, Any] | None]:
    """Return the weight files and the index.

    The order of preference is Transformers': what the config has `named`, then the single file, then the index.
    """
    if named is not None:
        return _named_files(store, named, receipts)
    listed = _weight_files(store)
    if store.exists(SINGLE):
        return _single_file(store, receipts)
    usual = [file for file in listed if not _SECOND_COPY.match(file)]
    unindexed = [file for file in usual if file.startswith("model")] or usual
    index = _read_object(store, INDEX, receipts)
    if index is None:
        model_copies = [file for file in listed if file.startswith("model")]
        return unindexed or model_copies or listed, None
    files = _indexed_files(store.locate(INDEX), index)
    # An index left over from another export names none of the files that are here.
    is_stale = set(files).isdisjoint(listed) and not any("/" in file for file in files)
    if unindexed and is_stale:
        return unindexed, index
    return files, index


def _single_file(store: Store, receipts: dict[str, tuple[int, str]]) -> tuple[list[str], dict[str, Any] | None]:
    """Return the weight files and the index of a folder that has model.safetensors."""
    try:
        index = _read_object(store, INDEX, receipts) if store.exists(INDEX) else None
        files = _indexed_files(INDEX, index) if index else []
    except UnreachableError:
        raise
    except BitwrightError:
        return [SINGLE], {}  # Nothing is loaded by this index, so it may be broken.
    # An index that names the single file adds to it, as exporters do for the MTP block.
    if SINGLE in files and all(map(store.exists, files)):
        return files, index
    return [SINGLE], index


def _named_files(
    store: Store, named: Any, receipts: dict[str, tuple[int, str]]
) -> tuple[list[str], dict[str, Any] | None]:
    """Return the weight files and the index that the config's `transformers_weights` leads to."""
    setting = f"transformers_weights in {store.locate(CONFIG)} names {named!r}"
    if not isinstance(named, str) or not is_inside(named) or not _is_weights(named.removesuffix(".index.json")):
        raise BitwrightError(f"{setting}, not a model's safetensors file or index in its folder. Correct or remove it.")
    if not store.read_range(named, 0, 1):
        raise BitwrightError(f"{setting}, which is not there. Fetch the model again, or remove the setting.")
    index = _read_object(store, named, receipts) if named.endswith(".json") else None
    if index is None:
        return [named], None
    return _indexed_files(store.locate(named), index), index


def _is_weights(file: str) -> bool:
    return file.endswith(".safetensors") and not is_adapter_weights(file)


def _weight_files(store: Store) -> list[str]:
    return list(filter(_is_weights, store.listing() or ()))


def _indexed_files(place: str, index: dict[str, Any]) -> list[str]:
    """Return the shards that an index names, and refuse any outside its folder. `place` is for messages."""
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise BitwrightError(f"{place} has no weight_map of file names. Fetch or export it again.")
    files = sorted(set(weight_map.values()))
    if len(files) > MAX_SHARDS:
        raise BitwrightError(f"{place} names over {MAX_SHARDS:,} shards. Check that it is genuine.")
    for file in files:
        if not is_inside(file):
            raise BitwrightError(f"{place} names a shard outside its folder: {file!r}. Do not load this checkpoint.")
    return files


def _read_shard(store: Store, file: str) -> Shard | None:
    """Read a shard's header, or return None if the file is absent. A file cut within its header has no tensors."""
    prefix = store.read_range(file, 0, 8)
    if prefix is None:
        return None
    if len(prefix.data) < 8:
        return Shard(prefix.file_size, expected_size=8)
    length = header_length(prefix.data, store.locate(file))
    if 8 + length > prefix.file_size:
        return Shard(prefix.file_size, expected_size=8 + length)
    header = store.read_range(file, 8, length)
    if header is None:
        return None
    tensors = parse_header(header.data, file)
    end = 8 + length + sum(info.nbytes for info in tensors.values())
    if end < prefix.file_size:
        raise DamagedError(file, f"it accounts for {end:,} of the file's {prefix.file_size:,} bytes")
    return Shard(prefix.file_size, end, length, hashlib.sha256(header.data).hexdigest(), tensors)


def _no_config(store: Store) -> str:
    """Return the message for a store without a config. On the Hub, it suggests a model in a subfolder."""
    if any(store.exists(file) for file in _ADAPTER_FILES):
        return _no_weights(store)
    files = store.all_files() if store.revision else []  # A local folder may be a whole disk.
    below = (file for file in files if file.endswith((f"/{CONFIG}", ".gguf")))
    found = next(below, "").removesuffix(f"/{CONFIG}")
    example = f", such as {store.name}/{found}" if found else ""
    return f"There is no {store.locate(CONFIG)}. Name the folder of a Hugging Face checkpoint{example}."


def _no_weights(store: Store) -> str:
    """Return the message for a store without a model's safetensors files."""
    if any(store.exists(file) for file in _PICKLES):
        return (
            f"{store.name} has only pickled weights, which can run code when loaded. "
            "If you trust it, load it in Transformers and save it again as safetensors."
        )
    if any(store.exists(file) for file in _ADAPTER_FILES):
        return f"{store.name} holds an adapter, but no model. Name its base model, and give --adapter."
    return f"{store.name} has no safetensors weights. Check the name, or finish the download."
