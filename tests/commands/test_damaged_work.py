"""Whatever is damaged or lost in the work folder, and whenever, the output has the bytes of an undamaged run."""

import shutil
from itertools import cycle
from pathlib import Path

import pytest
import tiny
from running import Listener, block_model

import bitwright
from bitwright.calibrate.windows import Windows
from bitwright.measure import measurements, passes
from bitwright.pipeline import writing
from bitwright.round import sequential
from bitwright.store import scratch


def zero_the_end(file):
    data = file.read_bytes()
    file.write_bytes(data[: 8 + int.from_bytes(data[:8], "little")].ljust(len(data), b"\0"))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-1])


def zero_all(file):
    file.write_bytes(bytes(file.stat().st_size))


HARMS = [zero_the_end, Path.unlink, flip_a_bit, cut_short, zero_all]


def weights(result):
    return (result.output / "model.safetensors").read_bytes()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_any_changed_byte_or_name_shows(tmp_path):
    scratch.save_atomically({"ids": tiny.IDS[:1, :4]}, file := tmp_path / "file")
    data = file.read_bytes()
    assert scratch.is_intact(file) and not scratch.is_intact(shutil.copy(file, tmp_path / "other"))
    for at in range(len(data)):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert not scratch.is_intact(file)


@pytest.mark.system
@pytest.mark.parametrize("kept", [0, measurements.KEPT_HESSIAN_BYTES])
@pytest.mark.parametrize("least_sampled", [1, 2048])
def test_each_file_of_the_passes_at_each_step(moe, tmp_path, monkeypatch, recipe, kept, least_sampled):
    """Every state file at every step, and every statistic once all are saved. test_ranges.py has the ranges' files."""
    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", kept)
    recipe(min_gradient_tokens=least_sampled)
    model, windows, clean, moments = block_model(moe), Windows(tiny.IDS), tmp_path / "clean", []
    assert len(tiny.IDS) > 1
    clean.mkdir()
    save = scratch.Journal.save

    def saving(journal, tensors, path):
        save(journal, tensors, path)
        journal.wait()
        if path.name.startswith("state") and kept:
            moments.append(shutil.copytree(clean, tmp_path / str(len(moments))))

    with monkeypatch.context() as patch:
        patch.setattr(scratch.Journal, "save", saving)
        passes.measure(model, windows, 0, clean, Listener())
    cases = [(folder, file) for folder in moments for file in sorted(folder.glob("state-*"))]
    cases += [(folder, file) for folder in moments for file in sorted(folder.glob("model*"))[-1:]]
    cases += [(clean, file) for file in sorted(clean.glob("[!r]*.safetensors" if kept else "*experts*"))]
    for (folder, file), harm in zip(cases, cycle(HARMS)):
        again, listener = shutil.copytree(folder, tmp_path / "again"), Listener()
        harm(again / file.name)
        passes.measure(model, windows, 0, again, listener)
        assert contents(again) == contents(clean), file
        assert listener.notices or (harm is Path.unlink and file.name.startswith("state")), file
        shutil.rmtree(again)


def test_the_backward_pass_stops_at_the_damaged_block(moe, tmp_path):
    model, windows = block_model(moe), Windows(tiny.IDS)
    passes.measure(model, windows, 0, tmp_path, Listener())
    lower = {file: file.stat().st_mtime_ns for file in tmp_path.glob("model.layers.0.*")}
    flip_a_bit(next(tmp_path.glob("model.layers.1.*")))
    passes.measure(model, windows, 0, tmp_path, Listener())
    assert lower and lower == {file: file.stat().st_mtime_ns for file in lower}


@pytest.fixture(scope="module")
def unwritten(dense, tmp_path_factory):
    """The work folder of a run that failed once all was rounded, and the bytes that it should end in."""
    root = tmp_path_factory.mktemp("damage")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(writing, "copy_side_files", None)
        bitwright.quantize(dense, root / "out", bpw=5, tokens=128)
    return root / "out.work", weights(bitwright.quantize(dense, root / "clean", bpw=5, tokens=128))


@pytest.mark.system
@pytest.mark.parametrize("harm", [zero_the_end, Path.unlink])
@pytest.mark.parametrize(
    ("pattern", "redone"),
    [
        ("tokens-*", "Writing calibration text"),
        ("measured-*/*o_proj*", "Measuring"),
        ("priced-*/[0-7]*", "Pricing"),
        ("rounded-*/[0-7]*", "Rounding"),
        ("bitwright_work.json", None),
    ],
)
def test_only_the_stage_of_the_damage_runs_again(dense, out, unwritten, pattern, redone, harm):
    work, listener = shutil.copytree(unwritten[0], Path(f"{out}.work")), Listener()
    for file in list(work.glob(pattern)):
        (harm if redone or harm is Path.unlink else zero_all)(file)
    assert weights(bitwright.quantize(dense, out, bpw=5, tokens=128, reporter=listener)) == unwritten[1]
    assert {"Writing calibration text", "Measuring", "Pricing", "Rounding"} & set(listener.stages) == {redone} - {None}
    assert ("damaged" in " ".join(listener.notices)) == bool(redone and harm is zero_the_end)


def test_a_piece_damaged_during_the_run_is_not_written(dense, out, monkeypatch):
    commit = scratch.commit
    monkeypatch.setattr(scratch, "commit", lambda draft, path: (commit(draft, path), flip_a_bit(path)))
    with pytest.raises(bitwright.BitwrightError, match="damaged while the job ran"):
        bitwright.quantize(dense, out, bits=4, effort="quick")


@pytest.mark.system
def test_each_kind_of_file_of_max_effort(moe, tmp_path, text, monkeypatch, batches):
    batches(elements=4 * 96 * 96)  # several tasks to a stack
    settings, moments = {"bits": 4, "effort": "max", "calibration": text, "tokens": 256}, []
    perform, work = sequential.round_sequential, tmp_path / "clean.work"

    def watched(source, windows, tasks, run):
        def noting(some):
            run(some)
            moments.append(shutil.copytree(work, tmp_path / f"moment-{len(moments)}"))

        perform(source, windows, tasks, noting)
        noting([])

    with monkeypatch.context() as patch:
        patch.setattr("bitwright.pipeline.stages.round_sequential", watched)
        expected = weights(bitwright.quantize(moe, tmp_path / "clean", **settings))

    def by_age(moment, pattern):
        return sorted(moment.glob(f"rounded-*/{pattern}"), key=lambda file: file.stat().st_mtime_ns)

    first, late, end, piece = moments[2], moments[-3], moments[-1], "?" * 20
    cases = [(first, by_age(first, "*.values")[0]), (late, by_age(late, "streams")[0])]
    cases += [(late, by_age(late, pattern)[-1]) for pattern in ("*.values", "*.shift", piece)]
    cases += [(moment, by_age(first, piece)[-1]) for moment in (late, end)]  # one that was shifted, in block 0
    cases += [(end, by_age(end, piece)[at]) for at in (0, -1)]
    for index, ((moment, file), harm) in enumerate(zip(cases, cycle(HARMS))):
        harm(shutil.copytree(moment, tmp_path / f"{index}.work") / file.parent.name / file.name)
        assert weights(bitwright.quantize(moe, tmp_path / str(index), **settings)) == expected, file


@pytest.mark.parametrize("harm", [zero_the_end, cut_short, zero_all])
def test_damaged_tokens_of_the_first_release_are_not_used(tmp_path, out, harm):
    stored, listener = shutil.copytree(Path(__file__).parents[1] / "stored/0.3.0", tmp_path / "stored"), Listener()
    planned = bitwright.load_plan(stored / "plan.json").calibration
    harm(stored / f"plan.json.work/tokens-{planned.sha256[:20]}.safetensors")
    result = bitwright.quantize(stored / "source", out, plan=stored / "plan.json", reporter=listener)
    assert result.manifest.calibration == planned and "damaged" in listener.notices[0]
