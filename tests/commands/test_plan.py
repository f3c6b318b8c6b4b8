import hashlib
import json
import re
import shutil

import pytest
import tiny
from running import Listener, cli, cli_json

import bitwright
from bitwright.store.tensors import StoredTensors

Q = "model.layers.0.self_attn.q_proj.weight"


def schemes(plan):
    return {tensor.name: tensor.scheme for tensor in plan.tensors}


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored, next(entry for entry in stored["tensors"] if entry["name"] == Q))
    path.write_text(json.dumps(stored))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


def test_a_plan_records_its_evidence(moe, path, text):
    stored = cli_json("plan", moe, "--to", "mlx", "-o", path, "--bpw", 6, "--calibration", text, "--tokens", 512)
    assert stored == json.loads(path.read_text())
    assert (stored["version"], stored["evidence"], stored["seed"]) == (1, "measured", 0)
    digest = hashlib.sha256((moe / "model.safetensors").read_bytes()).hexdigest()
    assert stored["source"]["sha256"]["model.safetensors"] == digest
    assert stored["calibration"]["tokens"] == 512 and "torch" in stored["software"]
    assert all(entry["reason"] and entry["role"] for entry in stored["tensors"])


def test_priors_are_labelled_and_read_no_weights(moe, path, monkeypatch):
    monkeypatch.setattr(StoredTensors, "load", lambda *_: pytest.fail("a weight was read"))
    assert "priors by role" in cli("plan", moe, "-o", path, "--bpw", 6, "--effort", "quick").stdout
    plan = bitwright.load_plan(path)
    assert plan.evidence == "priors" and plan.calibration is None
    assert all(tensor.reason.startswith("prior") for tensor in plan.tensors if tensor.scheme != "float")


def test_bits_go_where_they_matter(dense, tmp_path, calibrated):
    muted = tiny.edited(
        dense, tmp_path / "muted", lambda stored: stored["model.layers.0.mlp.down_proj.weight"].mul_(0.01)
    )
    chosen = schemes(bitwright.plan(muted, bpw=6, **calibrated))
    assert (
        chosen["model.layers.0.mlp.up_proj.weight"][0] == "2" and chosen["model.layers.1.mlp.up_proj.weight"][0] > "4"
    )


@pytest.mark.parametrize("keep_work", [True, False])
def test_carrying_out_a_plan_equals_one_run(moe, path, tmp_path, calibrated, keep_work):
    bitwright.plan(moe, path, bpw=5.5, seed=3, **calibrated)
    if not keep_work:
        shutil.rmtree(tmp_path / "plan.json.work")
    listener = Listener()
    planned = bitwright.quantize(moe, tmp_path / "a", plan=path, reporter=listener)
    direct = bitwright.quantize(moe, tmp_path / "b", bpw=5.5, seed=3, **calibrated)
    assert ("Measuring" in listener.stages) != keep_work
    assert planned.plan == direct.plan
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_an_edited_scheme_is_carried_out(dense, path, out):
    bitwright.plan(dense, path, bpw=4, effort="quick")
    edit(path, lambda _, entry: entry.update(scheme="8/32"))
    listener = Listener()
    result = bitwright.quantize(dense, out, plan=path, reporter=listener)
    assert tiny.config(out)["quantization"][Q.removesuffix(".weight")]["bits"] == 8
    assert result.plan.bytes == result.manifest.bytes and result.plan.predicted_loss is None
    assert "over the" in listener.notices[0]


@pytest.mark.families
@pytest.mark.parametrize("change", [{"scheme": "IQ4_NL"}, {"predicted_loss": 1e-9}])
def test_an_edit_of_equal_bytes_loses_its_prediction(dense, path, tmp_path, out, calibrated, change):
    before = bitwright.plan(dense, path, to="gguf", bits="Q4_0", **calibrated)
    edit(path, lambda _, entry: entry.update(change))
    assert "loss of 1 of its tensors is not known" in bitwright.inspect(path).notes[-1]
    after = bitwright.quantize(dense, out, plan=path).plan
    (edited,) = set(after.tensors) - set(before.tensors)
    assert (edited.name, edited.predicted_loss, edited.reason) == (Q, None, "edited in the plan")
    assert after.bytes == before.bytes and after.predicted_loss is None
    assert "predicts no loss for 1 of its tensors" in (out / "README.md").read_text()
    assert "What another size would buy" not in (out / "bitwright_report.html").read_text()
    assert bitwright.quantize(dense, tmp_path / "again", plan=after, effort="quick").plan.tensors == after.tensors


def test_another_spelling_of_a_scheme_is_no_edit(dense, path, out):
    before = bitwright.plan(dense, path, bits=4, effort="quick")
    edit(path, lambda _, entry: entry.update(scheme="4"))
    assert bitwright.quantize(dense, out, plan=path).plan.tensors == before.tensors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, entry: entry.update(scheme="7/64"), "cannot hold"),
        (lambda _, entry: entry.update(scheme="four"), "q_proj.*not a scheme"),
        (lambda _, entry: entry.update(sheme="4/64"), "sheme"),
        (lambda plan, entry: plan["tensors"].remove(entry), "only one of"),
        (lambda plan, entry: plan["tensors"].append(entry), "twice"),
        (lambda plan, _: plan.update(version=99), "Upgrade"),
        (lambda plan, _: plan.pop("kind"), "not a Bitwright plan"),
        (lambda plan, _: plan["source"]["sha256"].update({"model.safetensors": "0"}), "another model.safetensors"),
    ],
)
def test_a_bad_edit_is_refused(dense, path, out, change, message):
    bitwright.plan(dense, path, bpw=5, effort="quick")
    edit(path, change)
    with pytest.raises(bitwright.BitwrightError, match=message):
        bitwright.quantize(dense, out, plan=path)


def test_changed_calibration_text_is_noticed(dense, path, out, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(tiny.words(600))
    bitwright.plan(dense, path, bpw=5, calibration=text, tokens=256, work_dir=tmp_path / "elsewhere")
    text.write_text(tiny.words(600, seed=1))
    with pytest.raises(bitwright.BitwrightError, match="has changed"):
        bitwright.quantize(dense, out, plan=path)
    result = bitwright.quantize(dense, out, plan=path, calibration=text)
    assert result.manifest.calibration.sha256 != result.plan.calibration.sha256


def test_an_impossible_budget_is_refused_from_headers_with_the_smallest_size(moe, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StoredTensors, "load", lambda *_: pytest.fail("a weight was read"))
        message = cli("quantize", moe, "-o", out, "--bpw", 1, code=2).stderr
    smallest = int(re.search(r"([\d,]+) bytes", message)[1].replace(",", ""))
    assert bitwright.plan(moe, size=smallest, effort="quick").bytes == smallest
    assert bitwright.plan(moe, bpw=float(re.search(r"--bpw ([\d.]+)", message)[1]), effort="quick").bytes >= smallest
    with pytest.raises(bitwright.BitwrightError, match="cannot be met"):
        bitwright.plan(moe, size=smallest - 1, effort="quick")


def test_pins_hold_under_a_budget_and_the_last_wins(dense):
    plan = bitwright.plan(dense, bpw=6, pins=["*q_proj=2", "*.0.*q_proj.weight=8/32"], effort="quick")
    assert (schemes(plan)[Q], schemes(plan)[Q.replace("0", "1")]) == ("8/32", "2/64") and plan.bpw <= 6


def test_an_existing_plan_is_not_overwritten(dense, path):
    path.write_text("mine")
    assert "already exists" in cli("plan", dense, "-o", path, "--bpw", 5, code=2).stderr
    assert path.read_text() == "mine"
