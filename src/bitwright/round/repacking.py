"""Pack a task's matrices again, with what distillation has learned."""

from pathlib import Path

import torch
from torch import Tensor

from bitwright.codecs.codec import Tensors
from bitwright.formats.base import Format
from bitwright.round.distillation import line_names
from bitwright.round.kept import packed_tensors, read_kept
from bitwright.round.rounding import packed_parts
from bitwright.round.tasks import Task
from bitwright.store.scratch import Saved, save_with_notes


def repack(target: Format, task: Task, learned: Saved, result: Path) -> None:
    saved = Saved(task.result)
    tensors, notes = packed_tensors(saved), saved.notes()
    for name in task.schemes:
        weight, changed = target.inventory.weights[name], Tensors()
        if name in learned.tensors:
            changed = target.keep(weight, learned.load(name), None)
            notes[name][0]["refitted"] = True
        for scheme, chosen, form in read_kept(task, name):
            names = zip(*(line_names(name, task.experts.start + index) for index in chosen), strict=True)
            lines = [torch.stack([learned.load(key) for key in own]) for own in names if own[0] in learned.tensors]
            if lines and not isinstance(form, Tensor):
                codec = target.codec(weight, scheme)
                tuned = codec.tuned(form, *lines)
                for index, expert in packed_parts(target, weight, task.experts, chosen):
                    changed |= target.pack(weight, scheme, codec.encode(tuned[index]), None, expert)
        tensors |= changed
    save_with_notes(tensors, notes, result)
