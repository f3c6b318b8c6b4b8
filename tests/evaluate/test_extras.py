"""Greedy answers, tasks, pictures, plain rounding, and the source's saved side."""

import json

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from running import cli, cli_json, open_source
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

import bitwright
from bitwright.evaluate import answers, comparison, pictures
from bitwright.pipeline import stages

pytestmark = pytest.mark.job_steps("plain_rounding")

SHORT = {"windows": 1, "length": 16}


@pytest.fixture(scope="module")
def coarse(dense, tmp_path_factory):
    return bitwright.quantize(dense, tmp_path_factory.mktemp("coarse") / "out", bits=2, effort="quick").output


@pytest.mark.families
def test_answers_are_those_that_transformers_gives(dense, coarse, tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "TOKENS", 12)
    with pytest.raises(bitwright.BitwrightError, match="positions"):
        bitwright.compare(dense, coarse, answers=True)
    dense = tiny.edited(dense, tmp_path / "longer", max_position_embeddings=256)
    same, other = bitwright.compare(dense, [dense, coarse], answers=True, html=tmp_path / "a.html", **SHORT).artifacts
    assert same.answers.identical == len(same.answers.pairs) > other.answers.identical
    assert same.answers.median_parting is None and 0 <= other.answers.median_parting < 12
    tokenizer, model = open_source(dense).tokenizer, AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    for question, pair in list(zip(answers.questions(tokenizer), other.answers.pairs, strict=True))[:3]:
        ids = torch.tensor([question.ids])
        said = model.generate(ids, max_new_tokens=12, do_sample=False, eos_token_id=tokenizer.stops)[0, ids.shape[1] :]
        assert pair.source == tokenizer.backend.decode(said, skip_special_tokens=True)
    assert all(title in (tmp_path / "a.html").read_text() for title in ("Greedy answers", "Answers that loop"))


def test_what_counts_as_a_loop_as_json_and_as_parting():
    assert answers.loops([*range(50), *[7] * 24]) and answers.loops([9, *[*range(20)] * 3])
    assert not any(map(answers.loops, ([*range(99)], [1, 2] * 5, [*range(30)] * 2)))
    assert all(map(answers.is_json, ('{"a": 1}', "Here:\n```json\n[2, 3]\n```", "<think>{</think>\n[]")))
    assert not any(map(answers.is_json, ('{"a": 1', "42", "{'a': 1}", "")))
    short, long = answers.Answer([1, 2], True), answers.Answer([1, 2, 3], True)
    assert (answers.parting(short, short), answers.parting(short, long)) == (None, 2)


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [
        {"q": tiny.words(6, n), "options": [tiny.words(2, 99 * n + k) for k in range(3)], "gold": 0} for n in range(40)
    ]
    (folder := tmp_path / "tasks").mkdir()
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")}}
    common |= {"test_split": "train", "doc_to_text": "q"}
    choose = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "gold"}
    write = {"output_type": "generate_until", "doc_to_target": "q", "generation_kwargs": {"max_gen_toks": 3}}
    for name, settings, metric in (("choose", choose, "acc"), ("write", write, "exact_match")):
        (folder / f"{name}.yaml").write_text(
            json.dumps({"task": name, "metric_list": [{"metric": metric}]} | common | settings)
        )
    return folder, rows


@pytest.mark.families
def test_tasks_are_paired_with_the_source(dense, coarse, tasks):
    (folder, rows), tokenizer = tasks, open_source(dense).tokenizer.backend
    same, other = cli_json("compare", dense, dense, coarse, "--tasks", folder, "--windows", 1, "--limit", 30)[
        "artifacts"
    ]
    assert [(task["task"], task["questions"], task["flips"]) for task in same["tasks"]] == [
        ("choose", 30, 0),
        ("write", 30, 0),
    ]
    model = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)

    @torch.no_grad()
    def likelihood(question, option):
        ids, start = torch.tensor([tokenizer.encode(f"{question} {option}")]), len(tokenizer.encode(question))
        return model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[0, start:, None]).sum()

    right = [np.argmax([likelihood(row["q"], option) for option in row["options"]]) == 0 for row in rows[:30]]
    chosen = other["tasks"][0]
    assert chosen["source"] == pytest.approx(np.mean(right))
    assert chosen["flips"] >= abs(chosen["value"] - chosen["source"]) - 1e-9 and chosen["flips"] > 0 < chosen["stderr"]
    assert (
        "flip" in cli("compare", dense, coarse, "--tasks", folder / "choose.yaml", "--limit", 2, "--windows", 1).stdout
    )


@pytest.mark.families
def test_a_task_without_its_data_is_refused(dense, coarse, tasks):
    (tasks[0] / "rows.jsonl").unlink()
    with pytest.raises(bitwright.BitwrightError, match="lm-eval cannot load"):
        bitwright.compare(dense, coarse, tasks=[tasks[0] / "choose.yaml"])


@pytest.fixture(scope="module")
def seeing(source_of, tmp_path_factory):
    """A model, and two folders of smooth pictures, each with a file of chats about them."""
    root, draws = tmp_path_factory.mktemp("seeing"), np.random.default_rng(0)
    for kind, count in (("seen", 24), ("unseen", 6)):
        (root / kind).mkdir()
        for n in range(count):
            picture = Image.fromarray(draws.integers(256, size=(2, 2, 3), dtype=np.uint8))
            picture.resize((16, 16)).save(root / kind / f"{n}.png")
        chats = [
            {"image": f"{kind}/{n}.png", "question": "ab", "answer": tiny.words(400 if kind == "seen" else 2, n)}
            for n in range(count)
        ]
        (root / f"{kind}.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return tiny.with_processor(source_of("idefics3"), root / "source"), root


@pytest.mark.families
def test_the_kl_on_pictures_is_that_of_transformers_on_the_sources_answer(seeing, tmp_path, out, monkeypatch):
    monkeypatch.setattr(pictures, "ANSWER_TOKENS", 5)
    source, root = seeing
    bitwright.quantize(source, out, bits=8, towers=2, effort="quick")
    (score,) = bitwright.compare(source, out, images=root / "unseen/0.png", **SHORT).artifacts
    decoded = bitwright.convert(out, tmp_path / "float", to="float").output
    models = [AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32) for folder in (source, decoded)]
    processor = AutoProcessor.from_pretrained(source)
    processor.image_processor.do_image_splitting = False
    picture = [[Image.open(root / "unseen/0.png")]]
    inputs = processor(
        text=[f"<image>{pictures.QUESTION}"], images=picture, add_special_tokens=False, return_tensors="pt"
    )
    ids = models[0].generate(**inputs, max_new_tokens=5, do_sample=False)
    p, q = (model(ids, pixel_values=inputs.pixel_values).logits[0, -6:-1].detach().log_softmax(-1) for model in models)
    assert score.images == 1 and score.kl_images == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.01)


@pytest.mark.families
def test_a_tower_that_saw_pictures_loses_less_on_others(seeing, tmp_path, monkeypatch):
    source, root = seeing
    settings = {"bits": 8, "towers": 2, "calibration": root / "seen.jsonl", "tokens": 8192}
    bitwright.quantize(source, tmp_path / "calibrated", **settings)
    monkeypatch.setattr(stages, "measure_towers", lambda *_: None)
    bitwright.quantize(source, tmp_path / "blind", **settings)
    outputs = [tmp_path / "calibrated", tmp_path / "blind"]
    calibrated, blind = bitwright.compare(source, outputs, images=root / "unseen.jsonl", **SHORT).artifacts
    assert calibrated.kl_images < 0.8 * blind.kl_images and calibrated.images == 6
    assert ["calibrated on pictures" in (output / "README.md").read_text() for output in outputs] == [True, False]


def test_pictures_that_cannot_be_scored_are_refused(seeing, dense, coarse, text, tmp_path):
    source, root = seeing
    (tmp_path / "torn.png").write_bytes(b"\x89PNG")
    for model, images, message in (
        (dense, root / "unseen", "no vision tower"),
        (source, text, "has no picture"),
        (source, tmp_path / "torn.png", "cannot be read"),
        (source, tmp_path / "absent.jpg", "cannot be read"),
    ):
        with pytest.raises(bitwright.BitwrightError, match=message):
            bitwright.compare(model, model, images=images)
    assert "--limit counts" in cli("compare", dense, coarse, "--limit", 3, code=2).stderr


def test_the_card_sets_plain_rounding_of_the_same_size_beside_the_result(dense, out, calibrated):
    result = bitwright.quantize(dense, out, to="gguf", bits="Q4_1", **calibrated)
    (score,), card = result.comparison.artifacts, (out / "README.md").read_text()
    assert (score.plain_rounding.scheme, score.plain_rounding.bpw) == ("4/32", pytest.approx(score.bpw))
    assert score.plain_rounding.kl > 1.2 * score.kl and bitwright.load_manifest(out).comparison == result.comparison
    assert all(said in card and said in (out / "bitwright_report.html").read_text() for said in ("In use", "of plain"))


def test_the_source_runs_once_for_a_work_folder(moe, dense, tmp_path, monkeypatch):
    traced, trace, settings = [], comparison.trace, {"work_dir": tmp_path / "work", "windows": 2}
    out = bitwright.quantize(moe, tmp_path / "out", bits=4, effort="quick").output
    monkeypatch.setattr(comparison, "trace", lambda *given, **more: traced.append(1) or trace(*given, **more))
    first, again = (bitwright.compare(moe, out, **settings) for _ in range(2))
    assert first == again and len(traced) == 1
    (saved,) = tmp_path.glob("work/traced-*")
    saved.write_bytes(saved.read_bytes()[:-9] + bytes(9))
    assert bitwright.compare(moe, out, **settings) == first and len(traced) == 2
    changed = tiny.edited(moe, tmp_path / "changed", lambda tensors: tensors["model.norm.weight"].mul_(2))
    bitwright.compare(changed, out, **settings)
    assert len(traced) == 3
