"""The source's side of comparisons, kept so that it is computed once."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bitwright.evaluate.divergence import Trace
from bitwright.store.scratch import Saved, is_intact, save_atomically


class Traces:
    """In memory or, given a file for each key, on disk. The logits follow from the head's far smaller input."""

    def __init__(self, file: Callable[[str], Path] | None = None) -> None:
        self._file, self._held = file, dict[str, Trace]()

    def get(self, batch: slice, windows: Tensor, device: torch.device) -> Trace | None:
        key = _key(batch, windows)
        if not (self._file and (path := self._file(key)).exists() and is_intact(path)):
            return self._held.get(key)
        saved = Saved(path).load_all()
        samples = [saved.pop(name) for name in sorted(saved) if name.startswith("sample")]
        layers = sorted(int(name.removeprefix("gates")) for name in saved if name.startswith("gates"))
        routes = {n: (saved[f"chosen{n}"].to(device), saved[f"gates{n}"].to(device)) for n in layers}
        return Trace(saved["features"].to(device), routes, samples)

    def put(self, batch: slice, windows: Tensor, trace: Trace) -> None:
        if not self._file:
            self._held[_key(batch, windows)] = trace
            return
        tensors = {"features": trace.features} | {f"sample{n:04}": own for n, own in enumerate(trace.samples)}
        for layer, (chosen, gates) in trace.routes.items():
            tensors |= {f"chosen{layer}": chosen, f"gates{layer}": gates}
        save_atomically(tensors, self._file(_key(batch, windows)))


def _key(batch: slice, windows: Tensor) -> str:
    return repr((batch, windows.tolist()))
