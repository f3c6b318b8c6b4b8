"""Copy what a runtime needs beside the config and weights."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.textfiles import marked_encoding, read_text


def copy_side_files(checkpoint: Checkpoint, folder: Path, *more: str) -> tuple[str, ...]:
    """Returns their names. Text with a byte-order mark becomes plain UTF-8, which is all that runtimes read."""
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
    if checkpoint.adapter and checkpoint.adapter is not checkpoint.store:  # a fine-tune may have its own template
        if checkpoint.adapter.exists("tokenizer_config.json"):
            (folder / "chat_template.jinja").unlink(missing_ok=True)
        files += copy_side_files(Checkpoint.of_side_files(checkpoint.adapter), folder)
    return tuple(file for file in dict.fromkeys(files) if (folder / file).exists())


@contextmanager
def plain_side_files(checkpoint: Checkpoint) -> Iterator[str]:
    """A temporary folder from which Transformers can load the tokenizer or processor."""
    with TemporaryDirectory(prefix="bitwright-") as folder:
        copy_side_files(checkpoint, Path(folder), CONFIG)
        yield folder
