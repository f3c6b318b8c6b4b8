"""The source's side of comparisons, kept so that it is computed once."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bitwright.evaluate.divergence import Trace
from bitwright.store.scratch import Saved, is_intact, save_atomically


class Traces:
    """A cache of the source's traces: in memory or, given a file for each key, on disk.

    It keeps the head's input, which is far smaller than the logits that follow from it.
    """

    def __init__(self, file: Callable[[str], Path] | None = None) -> None:
        self._file = file
        self._in_memory: dict[str, Trace] = {}

    def get(self, batch: slice, windows: Tensor, device: torch.device) -> Trace | None:
        """Return the trace of a batch of these windows, unless it is absent or damaged."""
        key = _key(batch, windows)
        path = self._file(key) if self._file else None
        if not (path and path.exists() and is_intact(path)):
            return self._in_memory.get(key)
        saved = Saved(path).load_all()
        samples = [saved.pop(name) for name in sorted(saved) if name.startswith("sample")]
        layers = sorted(int(name.removeprefix("gates")) for name in saved if name.startswith("gates"))
        routes = {n: (saved[f"chosen{n}"].to(device), saved[f"gates{n}"].to(device)) for n in layers}
        return Trace(saved["features"].to(device), routes, samples)

    def put(self, batch: slice, windows: Tensor, trace: Trace) -> None:
        """Keep the trace of a batch of these windows."""
        if not self._file:
            self._in_memory[_key(batch, windows)] = trace
            return
        tensors = {"features": trace.features} | {f"sample{n:04}": sample for n, sample in enumerate(trace.samples)}
        for layer, (chosen, gates) in trace.routes.items():
            tensors |= {f"chosen{layer}": chosen, f"gates{layer}": gates}
        save_atomically(tensors, self._file(_key(batch, windows)))


def _key(batch: slice, windows: Tensor) -> str:
    return repr((batch, windows.tolist()))
