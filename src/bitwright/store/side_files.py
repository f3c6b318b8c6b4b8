"""Copy what a runtime needs beside the config and weights."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.textfiles import marked_encoding, parse_json_object, read_bytes, read_text

GENERATION_CONFIG = "generation_config.json"
TEMPLATE = "chat_template.jinja"
#: The JSON files that may hold a chat template. Only a processor reads those after the first.
TEMPLATE_HOLDERS = ("tokenizer_config.json", "chat_template.json", "processor_config.json", "preprocessor_config.json")


def copy_side_files(checkpoint: Checkpoint, folder: Path, *more: str) -> tuple[str, ...]:
    """Returns their names. A chat template that a tokenizer would not find also gets a file of its own."""
    files, template = _copy(checkpoint, folder, *more), _template(folder)
    if checkpoint.adapter and checkpoint.adapter is not checkpoint.store:
        tuned = Checkpoint.of_side_files(checkpoint.adapter)
        if own := _template(Path(tuned.store.locate(""))):
            template = own
            (folder / TEMPLATE).unlink(missing_ok=True)
        files += _copy(tuned, folder)
    found = (folder / TEMPLATE).exists() or side_settings(folder, TEMPLATE_HOLDERS[0]).get("chat_template")
    if template and not found:
        (folder / TEMPLATE).write_text(template, encoding="utf-8", newline="\n")
    return tuple(file for file in dict.fromkeys((*files, TEMPLATE)) if (folder / file).exists())


def _copy(checkpoint: Checkpoint, folder: Path, *more: str) -> tuple[str, ...]:
    """Text with a byte-order mark becomes plain UTF-8, which is all that runtimes read."""
    root = Path(checkpoint.store.locate(""))
    templates = sorted(path.relative_to(root).as_posix() for path in root.glob("additional_chat_templates/*.jinja"))
    files = (*checkpoint.side_files(), *templates, *more)
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        with (root / file).open("rb") as start:
            marked = marked_encoding(start.read(4))
        if marked and file.endswith((".json", ".jinja", ".txt")):
            (folder / file).write_text(read_text(root / file), encoding="utf-8")
        else:
            shutil.copyfile(root / file, folder / file)
    return files


def _template(folder: Path) -> str | None:
    """The default one, where several are named."""
    if (folder / TEMPLATE).exists():
        return read_text(folder / TEMPLATE)
    found = next(filter(None, (side_settings(folder, file).get("chat_template") for file in TEMPLATE_HOLDERS)), None)
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    found = found.get("default") if isinstance(found, dict) else found
    return found if isinstance(found, str) else None


def side_settings(folder: Path, file: str) -> dict[str, Any]:
    """Empty where there is no such file."""
    return parse_json_object(read_bytes(folder / file), file) if (folder / file).is_file() else {}


def token_ids(key: str, *configs: Any) -> list[int]:
    """Those under `key` in each config, which may give one id, a list or none."""
    stated = [config.get(key) for config in configs if isinstance(config, dict)]
    return [i for ids in stated for i in (ids if isinstance(ids, list) else [ids]) if type(i) is int and i >= 0]


@contextmanager
def plain_side_files(checkpoint: Checkpoint) -> Iterator[str]:
    """A temporary folder from which Transformers can load the tokenizer or processor."""
    with TemporaryDirectory(prefix="bitwright-") as folder:
        copy_side_files(checkpoint, Path(folder), CONFIG)
        yield folder
