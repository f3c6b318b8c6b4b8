"""Copy what a runtime needs beside the config and weights, and nothing else."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bitwright.errors import BitwrightError
from bitwright.store.adapter_files import ADAPTER_CONFIG, MLX_WEIGHTS, PEFT_WEIGHTS
from bitwright.store.files import Store
from bitwright.store.known_files import CARD_FILE, SETTINGS_FILES, USUAL_FILES
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.store.privacy import public_sentencepiece, public_settings
from bitwright.textfiles import decode_text, json_text, marked_encoding, parse_json_object, read_bytes, read_text

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
#: The JSON files that may hold a chat template. Only a processor reads those after the first.
TEMPLATE_HOLDERS = (TOKENIZER_CONFIG, "chat_template.json", "processor_config.json", "preprocessor_config.json")

_MOST_NAMED = 40


def copy_side_files(
    checkpoint: Checkpoint, folder: Path, *more: str, calibration: Sequence[Path] = ()
) -> tuple[str, ...]:
    """Copy the side files of a model and then those of its adapter, and return their names.

    A chat template that a tokenizer would not find also gets a file of its own. The files and folders of `calibration`
    text stay behind, whatever they are called.
    """
    files = _copy(checkpoint, folder, calibration, *more)
    template = _template(folder)
    adapter = _adapter_side_files(checkpoint)
    if adapter:
        adapter_template = _template(Path(adapter.store.locate("")))
        if adapter_template:
            template = adapter_template
            (folder / TEMPLATE).unlink(missing_ok=True)
        files += _copy(adapter, folder, calibration)
    found = (folder / TEMPLATE).exists() or side_settings(folder, TOKENIZER_CONFIG).get("chat_template")
    if template and not found:
        (folder / TEMPLATE).write_text(template, encoding="utf-8", newline="\n")
    return tuple(file for file in dict.fromkeys((*files, TEMPLATE)) if (folder / file).exists())


def _adapter_side_files(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return the side files of an adapter that has a folder apart from the model's."""
    if not checkpoint.adapter or checkpoint.adapter is checkpoint.store:
        return None
    return Checkpoint.of_side_files(checkpoint.adapter)


def _copy(checkpoint: Checkpoint, folder: Path, calibration: Sequence[Path], *more: str) -> tuple[str, ...]:
    """Copy one checkpoint's side files and `more` into a folder, and return their names."""
    store = checkpoint.store
    side_files = [file for file in checkpoint.side_files() if not _is_calibration(store, file, calibration)]
    files = (*side_files, *more)
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(public_content(store, file, files))
    return files


def _is_calibration(store: Store, file: str, calibration: Sequence[Path]) -> bool:
    """Return whether a file is calibration text. A calibration folder may also hold the model's tokenizer."""
    path = Path(store.locate(file))
    if any(given.is_file() and path.samefile(given) for given in calibration):
        return True
    folders = [given.resolve() for given in calibration if given.is_dir()]
    is_text = file.endswith((".json", ".jsonl", ".txt", ".md")) and file not in USUAL_FILES
    return is_text and any(path.resolve().is_relative_to(folder) for folder in folders)


def public_content(store: Store, file: str, copied: Collection[str]) -> bytes:
    """Return a small file as it goes into an output that has the `copied` files.

    Text with a byte-order mark becomes plain UTF-8, which is all that runtimes read. Configs and SentencePiece models
    lose their paths, hosts and credentials. Any other file keeps its bytes.
    """
    data = _read(store, file)
    if marked_encoding(data[:4]) and file.endswith((".json", ".jinja", ".txt")):
        data = decode_text(data, store.locate(file)).encode()
    if file.endswith((".model", ".spm")):
        return public_sentencepiece(data)
    if file in SETTINGS_FILES or file.endswith(CONFIG):
        with suppress(BitwrightError):  # The step that needs a broken config says what is wrong with it.
            settings = parse_json_object(data, file)
            public = json_text(public_settings(settings, copied))
            return data if public == json_text(settings) else public.encode()
    return data


def _read(store: Store, file: str) -> bytes:
    data = store.read(file)
    if data is None:
        raise BitwrightError(f"{store.locate(file)} has gone. Restore it, and run the command again.")
    return data


def hash_side_files(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the SHA-256 of each side file of a checkpoint on disk. An adapter's are listed under `adapter/`."""
    holders = {"": checkpoint, "adapter/": _adapter_side_files(checkpoint)}
    return {
        prefix + file: hashlib.sha256(_read(holder.store, file)).hexdigest()
        for prefix, holder in holders.items()
        if holder
        for file in holder.side_files()
    }


def left_out_notice(checkpoint: Checkpoint) -> str | None:
    """Return one sentence that names what lies beside a model and its adapter and is not copied, if anything does."""
    used = {CONFIG, CARD_FILE, ADAPTER_CONFIG, PEFT_WEIGHTS, MLX_WEIGHTS, *checkpoint.receipts}
    used |= {info.file for info in checkpoint.tensors.values()}
    local = checkpoint.on_disk(weights=False)
    names = files_beside(checkpoint.store, used | {*local.side_files(), *local.files_of_stages()})
    adapter = _adapter_side_files(checkpoint)
    if adapter and adapter.store.locate("") != checkpoint.store.locate(""):
        names += [
            f"{adapter.store.name}/{name}" for name in files_beside(adapter.store, used | set(adapter.side_files()))
        ]
    return not_copied(names)


def files_beside(store: Store, used: Collection[str]) -> list[str]:
    """Return the visible files and folders at a store's top level that are not `used`, and are not Bitwright's."""
    used_folders = {file.partition("/")[0] for file in used if "/" in file}
    names = [file for file in store.listing() or () if file not in used]
    names += [f"{folder}/" for folder in store.subfolders() if folder not in used_folders]
    return [name for name in names if not name.startswith((".", "bitwright_"))]


def not_copied(names: Sequence[str]) -> str | None:
    """Return the notice for files that stay behind, or None if there are none."""
    if not names:
        return None
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (
        "An output gets only the tokenizer, template, processor and licence files of its source. "
        f"Not copied: {', '.join(names[:_MOST_NAMED])}{more}. Copy by hand any that you mean to publish."
    )


def _template(folder: Path) -> str | None:
    """Return a folder's chat template, or None. Where several are named, return the default one."""
    if (folder / TEMPLATE).exists():
        return read_text(folder / TEMPLATE)
    stated = (side_settings(folder, file).get("chat_template") for file in TEMPLATE_HOLDERS)
    found = next(filter(None, stated), None)
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    found = found.get("default") if isinstance(found, dict) else found
    return found if isinstance(found, str) else None


def side_settings(folder: Path, file: str) -> dict[str, Any]:
    """Return the object in a JSON side file, or an empty one if there is no such file."""
    return parse_json_object(read_bytes(folder / file), file) if (folder / file).is_file() else {}


def token_ids(key: str, *configs: Any) -> list[int]:
    """Return the token ids under `key` in all the configs, each of which may give one id, a list or none."""
    ids = []
    for config in configs:
        stated = config.get(key) if isinstance(config, dict) else None
        candidates = stated if isinstance(stated, list) else [stated]
        ids += [token for token in candidates if type(token) is int and token >= 0]
    return ids


@contextmanager
def plain_side_files(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a temporary folder from which Transformers can load the tokenizer or the processor."""
    with TemporaryDirectory(prefix="bitwright-") as folder:
        copy_side_files(checkpoint, Path(folder), CONFIG)
        yield folder
