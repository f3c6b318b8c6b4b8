"""A copy of a checkpoint whose selection biases are centred, so that they survive a cast."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bitwright.auditing.biases import Bias
from bitwright.auditing.results import Repair, Rerouting
from bitwright.errors import BitwrightError
from bitwright.model.selection import SelectionRule
from bitwright.progress import Reporter
from bitwright.store.floats import decode, encode
from bitwright.store.layout import Checkpoint
from bitwright.store.staging import check_space, staged_folder
from bitwright.textfiles import write_json

REPAIR_FILE = "bitwright_repair.json"


def repair(
    checkpoint: Checkpoint,
    biases: Sequence[Bias],
    rule: SelectionRule,
    before: Rerouting | None,
    output: Path,
    reporter: Reporter,
) -> Repair:
    """Write the new folder. Its headers are the source's, and so are all bytes but those of the biases."""
    _check_repairable(checkpoint.require_complete(), biases, rule)
    patches = {bias.name: found for bias in biases if (found := _centred(bias, rule))}
    shifts = {name: shift for name, (shift, _) in patches.items()}
    record = Repair(source=checkpoint.store.name, revision=checkpoint.store.revision, shifts=shifts, before=before)
    root = checkpoint.store.on_disk([*(checkpoint.store.listing() or ()), *checkpoint.shards]).folder
    touched = {checkpoint.tensors[name].file for name in patches}
    sizes = {file: (root / file).stat().st_size for file in _files(root) if file != REPAIR_FILE}
    with staged_folder(output) as folder:
        for file in sizes:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
        # Only weights are linked: an edit to a linked config would change the source's too.
        linked = {f for f in sizes if f.endswith(".safetensors") and f not in touched and _link(root / f, folder / f)}
        copied = {file: size for file, size in sizes.items() if file not in linked}
        check_space({output: sum(copied.values())})
        with reporter.stage("Copying", sum(copied.values())) as advance:
            for file, size in copied.items():
                shutil.copyfile(root / file, folder / file)
                advance(size)
        for name, (_, data) in patches.items():
            info = checkpoint.tensors[name]
            with (folder / info.file).open("r+b") as shard:
                shard.seek(info.start)
                shard.write(data)
        write_json(folder / REPAIR_FILE, record)
    return record


def _check_repairable(checkpoint: Checkpoint, biases: Sequence[Bias], rule: SelectionRule) -> None:
    name = checkpoint.store.name
    if not biases:
        raise BitwrightError(f"{name} has no selection biases, so there is nothing to fix. Run audit without --fix.")
    if not rule.known:
        raise BitwrightError(
            f"It is not known whether a {checkpoint.config.get('model_type')!r} model routes the same once its biases "
            "are shifted, so they are left alone. Make sure that the runtime keeps them in float32."
        )
    if broken := [bias.name for bias in biases if not bias.finite]:
        raise BitwrightError(f"{broken[0]} holds NaN or infinity, which centring cannot mend. Fetch {name} again.")


def _centred(bias: Bias, rule: SelectionRule) -> tuple[float, bytes] | None:
    """The constant and the new bytes. None if the bias is centred already, or is 16-bit and would be rounded again."""
    shift = rule.centre(bias.values)
    values = bias.values - np.float32(shift)
    data = encode(values, bias.info.dtype)
    return (shift, data) if shift and np.array_equal(decode(data, bias.info.dtype), values) else None


def _files(root: Path) -> Iterator[str]:
    """Everything but hidden folders, such as .git."""
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        paths = (Path(folder, file) for file in files)
        yield from (path.relative_to(root).as_posix() for path in paths if path.is_file())


def _link(source: Path, target: Path) -> bool:
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        return False
    return True
