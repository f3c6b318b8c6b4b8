"""What `--max-memory` rests on: estimates that count what the model's code makes, and windows in batches."""

import pytest
import tiny
import torch
from running import block_model, cli, logits, open_source
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bitwright
from bitwright.backend.resources import PROCESS_BYTES, Resources
from bitwright.calibrate import sampling
from bitwright.commands import compare
from bitwright.evaluate.text import text_windows
from bitwright.model.run.temporaries import largest_temporary
from bitwright.model.weights import rotation
from bitwright.model.weights.rotation import Rotation
from bitwright.pipeline.estimate import comparison_batch
from bitwright.pipeline.job import standard_memory
from bitwright.pipeline.request import Settings


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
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


@pytest.mark.families
def test_batches_change_no_figure(model, out, text, monkeypatch):
    bitwright.quantize(model, out, bits=3, effort="quick")
    (whole,) = bitwright.compare(model, out, text=text, windows=8, length=50).artifacts
    monkeypatch.setattr(compare, "comparison_batch", lambda *_: (3, 0))
    (batched,) = bitwright.compare(model, out, text=text, windows=8, length=50).artifacts
    for key, value in whole.model_dump(exclude={"artifact", "task"}, exclude_none=True).items():
        assert getattr(batched, key) == pytest.approx(value, rel=1e-4), key


def test_too_many_windows_are_refused_before_they_are_made(dense, monkeypatch):
    monkeypatch.setattr(compare, "built_in_windows", lambda *_: pytest.fail("the windows were made"))
    with pytest.raises(bitwright.BitwrightError, match=r"--max-memory is 1.*fewer --windows"):
        bitwright.compare(dense, dense, windows=10**12, max_memory="1GB")


def test_a_text_too_long_to_cut_so_many_windows_from_is_refused(dense, monkeypatch):
    monkeypatch.setattr("bitwright.evaluate.text._READ_WHOLE", 1000)
    tokenizer, pieces = open_source(dense).tokenizer, [tiny.words(1000)] * 10
    assert text_windows(pieces, tokenizer, 100, 8, "it", room=10**6).shape == (100, 8)
    with pytest.raises(bitwright.BitwrightError, match="fewer --windows, give a shorter text"):
        text_windows(pieces, tokenizer, 100, 8, "it", room=10**5)


@pytest.mark.parametrize("turn", [Rotation(-1, "norm"), Rotation(-2), Rotation(-1, heads=(-2, 8))])
def test_a_large_tensor_is_rotated_in_pieces_to_the_same_values(turn, monkeypatch):
    values, norm = torch.randn(1000, 96).bfloat16(), torch.rand(96)
    whole = turn.applied(values, lambda _: norm)
    monkeypatch.setattr(rotation, "_PIECE_ELEMENTS", 10_000)
    torch.testing.assert_close(turn.applied(values, lambda _: norm), whole, atol=1e-6, rtol=0)


@pytest.fixture(scope="module")
def large_cache(tmp_path_factory):
    """Each token's keys and values take 128 kB in float32."""
    shape = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128, "num_hidden_layers": 4}
    return tiny.make(tmp_path_factory.mktemp("models") / "large_cache", **shape, max_position_embeddings=512)


@pytest.mark.families
def test_a_jobs_memory_counts_the_caches_of_writing_text(large_cache, text, monkeypatch):
    monkeypatch.setattr("bitwright.backend.device.total_memory", lambda: 16 * 10**9)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    source, caches = open_source(large_cache), 128 * 128 * 2**17
    preview = bitwright.plan(large_cache, bits=4, effort="quick", tokens=16_384).estimate
    assert preview.memory_bytes == standard_memory(source, Settings(tokens=16_384)) > PROCESS_BYTES + caches
    assert standard_memory(source, Settings(tokens=16_384, sources=(text,))) < PROCESS_BYTES + caches


@pytest.mark.families
@pytest.mark.parametrize("limit", [1_300_000_000, 2_000_000_000, 3_500_000_000])
def test_writing_text_takes_as_many_windows_as_the_limit_holds(large_cache, limit):
    source = open_source(large_cache, limit)
    assert 0.6 * limit < sampling.writing_bytes(source.inventory, (256, 128), source.resources.capacity()) <= limit
