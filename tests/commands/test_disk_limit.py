"""The least `--max-disk` that a job accepts at its start holds to its end."""

import json
import re
from contextlib import contextmanager

import pytest
import tiny
from PIL import Image
from running import Listener, folder_bytes

import bitwright
from bitwright.calibrate import passages
from bitwright.sizes import parse_size
from bitwright.store import scratch, writer

pytestmark = pytest.mark.system


def least_limit(command, *arguments, **settings):
    listener = Listener()
    with pytest.raises(bitwright.BitwrightError, match="--max-disk is 1") as refusal:
        command(*arguments, max_disk=1, reporter=listener, **settings)
    assert "Checking the weights" not in listener.stages
    return parse_size(re.search(r"about (\S+ \w+)", str(refusal.value))[1])


@pytest.fixture
def work(tmp_path):
    return tmp_path / "work"


@pytest.fixture
def sizes(work, monkeypatch):
    """Those of the work folder, each time that a file is finished there."""
    seen, commit, finish = [], scratch.commit, writer.ShardWriter.finish
    monkeypatch.setattr(scratch, "commit", lambda *names: seen.append(folder_bytes(work)) or commit(*names))
    monkeypatch.setattr(writer.ShardWriter, "finish", lambda self: finish(self) or seen.append(folder_bytes(work)))
    return seen


@pytest.mark.parametrize(
    "settings",
    [
        {"to": "compressed-tensors", "bits": "int8", "tokens": 128},
        {"to": "compressed-tensors", "bits": 4, "kv_cache": "fp8", "effort": "quick"},
        {"bpw": [4.5, 6], "effort": "max", "tokens": 128},
    ],
)
def test_the_limit_that_is_asked_for_is_enough(dense, text, out, work, sizes, settings):
    settings = settings | {"work_dir": work, "calibration": text}
    limit = least_limit(bitwright.quantize, dense, out, **settings)
    bitwright.quantize(dense, out, max_disk=limit, **settings)
    assert max(sizes) <= limit


def test_the_trials_of_max_kl_are_counted_for_a_plan_too(dense, text, work, sizes):
    settings = {"max_kl": 0.003, "tokens": 64, "calibration": text, "work_dir": work}
    limit = least_limit(bitwright.plan, dense, **settings)
    assert bitwright.plan(dense, max_disk=limit, **settings).kl_search
    assert max(sizes) <= limit


def test_pictures_and_the_hessians_of_a_tower_are_counted(source_of, tmp_path, out, work, sizes):
    source = tiny.with_processor(source_of("idefics3"), tmp_path / "source")
    Image.new("RGB", (40, 30), "red").save(tmp_path / "a.png")
    (tmp_path / "data.jsonl").write_text(json.dumps({"image": "a.png", "text": tiny.words(300)}))
    settings = {"bits": 4, "towers": 8, "calibration": tmp_path / "data.jsonl", "tokens": 128, "work_dir": work}
    limit, listener = least_limit(bitwright.quantize, source, out, **settings), Listener()
    bitwright.quantize(source, out, max_disk=limit, reporter=listener, **settings)
    assert "Measuring the towers" in listener.stages and max(sizes) <= limit


def test_a_job_resumes_within_its_limit_and_stale_pieces_give_way(dense, out, work, sizes):
    class Interrupter(Listener):
        @contextmanager
        def stage(self, title, total):
            if title == "Writing":
                raise KeyboardInterrupt
            yield lambda _: None

    settings = {"bits": 8, "tokens": 64, "work_dir": work}
    limit = least_limit(bitwright.quantize, dense, out, **settings)
    for group_size in (64, 128, 64):  # the same size, in other pieces
        with pytest.raises(KeyboardInterrupt):
            bitwright.quantize(dense, out, max_disk=limit, group_size=group_size, reporter=Interrupter(), **settings)
    listener = Listener()
    bitwright.quantize(dense, out, max_disk=limit, group_size=64, reporter=listener, **settings)
    assert max(sizes) <= limit and not {"Measuring", "Rounding"} & set(listener.stages)


@pytest.mark.parametrize("words", [1000, 100_000])
def test_two_passes_over_a_text_choose_what_a_temporary_file_does(words, monkeypatch):
    monkeypatch.setattr(passages, "_ALL_KEPT", 100_000)
    pieces = [tiny.words(words), "", "the end"]
    assert passages.sample_in_two_passes(pieces, pieces, 50_000, 3) == passages.sample(pieces, 50_000, 3)
