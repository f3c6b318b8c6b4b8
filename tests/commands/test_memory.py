"""What `--max-memory` rests on: estimates that count what the model's code makes, and windows in batches."""

import pytest
import tiny
import torch
from running import block_model, cli, logits, open_source
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bitwright
from bitwright.backend.resources import Resources
from bitwright.commands import compare
from bitwright.model.temporaries import largest_temporary
from bitwright.pipeline.estimate import comparison_batch


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [own.untyped_storage().nbytes() for own in tree_leaves(result) if isinstance(own, torch.Tensor)]
        self.nbytes = max([self.nbytes, *sizes])
        return result


@pytest.mark.parametrize(("family", "settings"), [("gpt_oss", {}), ("nemotron_h", {"chunk_size": 128})])
def test_the_largest_temporary_is_that_of_a_real_pass(tmp_path, family, settings):
    source = tiny.make(tmp_path / "source", family, max_position_embeddings=1024, **settings)
    with Largest() as seen:
        logits(source, torch.arange(1024)[None] % 300)
    assert largest_temporary(block_model(source).inventory, 1024) == pytest.approx(seen.nbytes, rel=0.01)


def test_a_window_too_long_for_the_limit_is_refused(tmp_path, text):
    source = tiny.make(tmp_path / "source", "gpt_oss", max_position_embeddings=8192)
    refusal = cli("compare", source, source, "--text", text, "--length", 6000, "--max-memory", "2GB", code=2)
    assert "shorter --length" in " ".join(refusal.stderr.split())


def test_many_windows_are_batched_to_fit(moe):
    resources, windows = Resources.of("cpu", "1GB"), torch.zeros(20_000, 64)
    at_once, needed = comparison_batch(open_source(moe).inventory, windows, 1, resources)
    assert 1 < at_once < 2000 and needed <= 10**9
    assert comparison_batch(open_source(moe).inventory, windows[:16], 1, resources)[0] == 16


def test_batches_change_no_figure(model, out, text, monkeypatch):
    bitwright.quantize(model, out, bits=3, effort="quick")
    (whole,) = bitwright.compare(model, out, text=text, windows=8, length=50).artifacts
    monkeypatch.setattr(compare, "comparison_batch", lambda *_: (3, 0))
    (batched,) = bitwright.compare(model, out, text=text, windows=8, length=50).artifacts
    for key, value in whole.model_dump(exclude={"artifact"}, exclude_none=True).items():
        assert getattr(batched, key) == pytest.approx(value, rel=1e-4), key
