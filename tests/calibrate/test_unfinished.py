"""Text that was interrupted while the model wrote it."""

from contextlib import contextmanager

import pytest
from running import open_source

import bitwright
from bitwright.backend.workers import Workers
from bitwright.calibrate import sampling, unfinished
from bitwright.model.run.generate import Decoder
from bitwright.progress import Reporter

SHAPE = 8, 12


class Interrupter(Reporter):
    """Presses Ctrl-C once so many tokens have been written."""

    def __init__(self, tokens):
        self.left = tokens

    @contextmanager
    def stage(self, title, total):
        def advance(done):
            self.left -= done if title == "Writing calibration text" else 0
            if self.left <= 0:
                raise KeyboardInterrupt

        yield advance


@pytest.fixture
def sampled(monkeypatch):
    """The number of tokens of each step of the model. Progress is saved after every step."""
    counts, step = [], Decoder.step
    monkeypatch.setattr(unfinished, "SAVE_INTERVAL", 0)
    monkeypatch.setattr(Decoder, "step", lambda self, ids: counts.append(len(ids)) or step(self, ids))
    return counts


def write(source, saved, reporter=None, seed=0):
    return sampling.write_text(source.model, source.tokenizer, SHAPE, seed, Workers(), reporter or Reporter(), saved)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "glm_shared", "lfm2_moe", "qwen3_5_moe_text"])
def test_every_kind_of_cache_continues_to_the_same_tokens(source_of, family, tmp_path, sampled, batches, monkeypatch):
    batches(tokens=4 * sampling._TOKENS_PER_ROW)  # four windows at a time
    monkeypatch.setattr(sampling, "_prompts", lambda *_: ([3 + number, 5] for number in range(99)))
    source = open_source(source_of(family))
    monkeypatch.setattr(type(source.tokenizer), "stops", property(lambda _: set(range(0, 300, 9))), raising=False)
    expected = write(source, None)
    saved = unfinished.UnfinishedText(tmp_path / "progress", "model", 10**9)
    sampled.clear()
    for tokens in (40, 48, 60, 90):  # in the first batch, at its end, in the second, and among the steered windows
        with pytest.raises(KeyboardInterrupt):
            write(source, saved, Interrupter(tokens))
    assert write(source, saved).equal(expected)
    assert sum(sampled) <= expected.numel() + 3 * 4  # a batch that is taken up repeats one step


@pytest.mark.parametrize("fault", ["another seed", "another model", "damaged", "no room for the cache"])
def test_progress_that_cannot_be_used_changes_no_token(dense, tmp_path, sampled, fault):
    source, path = open_source(dense), tmp_path / "progress"
    room = 16_000 if fault == "no room for the cache" else 10**9
    earlier = unfinished.UnfinishedText(path, "other" if fault == "another model" else "model", room)
    with pytest.raises(KeyboardInterrupt):
        write(source, earlier, Interrupter(80), seed=int(fault == "another seed"))
    if fault == "damaged":
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    sampled.clear()
    found = write(source, unfinished.UnfinishedText(path, "model", room))
    assert sum(sampled) == found.numel() and found.equal(write(source, None))


@pytest.mark.families
def test_the_same_command_takes_the_text_up(dense, tmp_path, sampled):
    settings = {"bits": 4, "tokens": 256}
    expected = bitwright.plan(dense, **settings).calibration
    whole = sum(sampled)
    with pytest.raises(KeyboardInterrupt):
        bitwright.plan(dense, tmp_path / "plan.json", reporter=Interrupter(0.75 * whole), **settings)
    sampled.clear()
    assert bitwright.plan(dense, tmp_path / "plan.json", **settings).calibration == expected
    assert 0 < sum(sampled) < whole / 3 and not list(tmp_path.glob(f"*/{unfinished.UNFINISHED_FILE}*"))
