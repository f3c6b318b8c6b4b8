"""Files as editors and spreadsheets save them give the result of the clean file."""

import csv
import io
import json
import shutil
import sys

import pytest
import tiny
from reading import read
from running import cli

import bitwright

SAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: f"\n\n{text}\n\n\n".encode(),
}
DOCUMENTS = ['She said "oui, très"; then left.', "Two\nlines | here", "x" * 200_000]


def table(rows, delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


def documents(path, content):
    path.write_text(content, encoding="utf-8")
    return read(path, "{{ messages | map(attribute='content') | join('/') }}")[0].split("\n\n")


@pytest.mark.families
@pytest.mark.parametrize("way", SAVED)
def test_a_model_a_text_and_a_plan_saved_another_way_give_the_same_weights(dense, text, tmp_path, way):
    clean = bitwright.quantize(dense, tmp_path / "clean", bpw=5, calibration=text, tokens=256)
    folder = shutil.copytree(dense, tmp_path / "mon modèle")
    (folder / "config.json").write_bytes(SAVED[way]((dense / "config.json").read_text()))
    plan = clean.plan.model_dump(mode="json")
    plan["source"]["sha256"].pop("config.json")
    (tmp_path / "le plan.json").write_bytes(SAVED[way](json.dumps(plan, indent=1)))
    (tmp_path / "été 1.txt").write_bytes(SAVED[way](text.read_text()))
    given = {"plan": tmp_path / "le plan.json", "calibration": tmp_path / "été 1.txt"}
    saved = bitwright.quantize(folder, tmp_path / "ma sortie", **given)
    assert (saved.output / "model.safetensors").read_bytes() == (clean.output / "model.safetensors").read_bytes()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", ["", "sep=;\n", "Exported notes\n\n", "Summary\n"])
def test_csv_with_any_delimiter_and_title(tmp_path, delimiter, above):
    rows = [("id", " Text ", ""), *((n, text, "") for n, text in enumerate(DOCUMENTS)), ("", "", "")]
    assert documents(tmp_path / "a.csv", above + table(rows, delimiter)) == DOCUMENTS


def test_csv_of_one_column_needs_no_quotes(tmp_path):
    assert documents(tmp_path / "a.csv", 'text\nYes, quite.\n"No; never."\n') == ["Yes, quite.", "No; never."]


def test_a_label_in_a_row_is_not_taken_for_the_header(tmp_path):
    assert documents(tmp_path / "a.csv", "prompt,kind\nWhy?,text\nHow?,chat\n") == ["Why?", "How?"]


def test_csv_with_pairs_or_conversations(tmp_path):
    assert documents(tmp_path / "a.csv", table([("prompt", "completion"), ("Why?", "So.")])) == ["Why?/So."]
    chat = json.dumps([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}])
    assert documents(tmp_path / "b.tsv", table([("messages",), (chat,)], "\t")) == ["Hi/Ho"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b\n1,2\n", "no header that names its text"),
        ("id,text\n1,one, two\n", "line 2 has more cells"),
        ('id,text\n1,"open\n2,more\n', "is not CSV"),
    ],
)
def test_an_ambiguous_csv_is_refused(dense, tmp_path, out, content, cause):
    (tmp_path / "a.csv").write_text(content)
    assert cause in cli("quantize", dense, "-o", out, "--bpw", 5, "--calibration", tmp_path / "a.csv", code=2).stderr


def test_a_csv_calibrates_as_its_text_does(dense, tmp_path):
    text = tiny.words(1000)
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "a.csv").write_text(table([("text",), (text,)]))
    plain, rows = (bitwright.plan(dense, bpw=5, calibration=tmp_path / name, tokens=128) for name in ("a.txt", "a.csv"))
    assert plain.calibration.sha256 == rows.calibration.sha256


def test_a_role_is_understood_in_any_case_and_an_unknown_one_is_refused(tmp_path):
    def roles(*written):
        (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": r, "content": "x"} for r in written]}))
        return read(tmp_path / "a.jsonl")[0]

    assert roles("SYSTEM", " User ", "gpt") == "<system>x<user>x<assistant>x"
    with pytest.raises(bitwright.BitwrightError, match="line 1 has a message with the role 'client'"):
        roles("client", "assistant")


@pytest.mark.parametrize("levels", [101, 600, 100_000])
def test_a_config_nested_past_the_limit_is_refused(dense, tmp_path, out, levels):
    folder = shutil.copytree(dense, tmp_path / "model")
    (folder / "config.json").write_text(f'{{"x": {"[" * levels}{"]" * levels}, {json.dumps(tiny.config(dense))[1:]}')
    assert "over 100 levels" in cli("quantize", folder, "-o", out, "--bpw", 5, code=2).stderr


def test_a_missing_extra_is_named(dense, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "`ray` extra" in cli("quantize", dense, "-o", out, "--bpw", 5, "--ray", "local", code=2).stderr
