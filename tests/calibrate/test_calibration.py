import itertools
from types import SimpleNamespace

import pytest
import tiny
import torch
from running import Listener, cli_json, open_source

import bitwright
from bitwright.backend.workers import Workers
from bitwright.calibrate import sampling
from bitwright.calibrate.library import library_windows
from bitwright.calibrate.windows import cut_windows, default_text_tokens, default_tokens
from bitwright.evaluate.text import built_in_texts
from bitwright.pipeline import calibration, calibration_text, keys
from bitwright.pipeline.request import Settings
from bitwright.progress import Reporter
from bitwright.store.scratch import save_atomically


@pytest.fixture(scope="module")
def source(moe):
    return open_source(moe)


def test_held_out_windows_are_not_calibrated_on(source):
    windows = cut_windows(source.tokenizer.encode(tiny.words(3000)), 16, 64, [])
    assert windows.calibration.shape == (16, 64) and len(windows.held_out) == 8
    assert not {tuple(w) for w in windows.calibration.tolist()} & {tuple(w) for w in windows.held_out.tolist()}


def test_too_little_text(dense, text, out):
    with pytest.raises(bitwright.BitwrightError, match=r"only [\d,]+ of 100,000 tokens"):
        bitwright.quantize(dense, out, bpw=6, calibration=text, tokens=100_000)
    listener = Listener()
    assert bitwright.plan(dense, bpw=6, calibration=text, reporter=listener).calibration.tokens < 32768
    assert "fewer than the usual" in listener.notices[0]


@pytest.mark.parametrize(
    ("widest", "standard", "at_max"),
    [(1536, 20_480, 32_768), (8192, 32_768, 32_768), (12_288, 49_152, 49_152), (18_944, 75_776, 75_776)],
)
def test_the_default_text_grows_with_the_widest_matrix(widest, standard, at_max):
    groups = {name: [SimpleNamespace(shape=(64, columns))] for name, columns in (("up", 64), ("down", widest))}
    inventory = SimpleNamespace(experts=0, input_groups=lambda: groups)
    assert default_text_tokens(inventory) == standard
    assert default_text_tokens(inventory, is_max_effort=True) == at_max


def test_default_tokens_grow_with_sparsity(dense, tmp_path):
    sparse = tiny.make(tmp_path / "sparse", "granitemoe", num_local_experts=32, num_hidden_layers=1)
    assert [default_tokens(open_source(m).inventory) for m in (dense, sparse)] == [32_768, 131_072]


def test_a_narrow_dense_model_takes_less_of_the_default_text(dense, moe, text):
    inventory = open_source(dense).inventory
    assert calibration.token_count(inventory, Settings()) == 20_480
    others = (Settings("max"), Settings(sources=(text,)), Settings(sources=("self", text)))
    assert {calibration.token_count(inventory, settings) for settings in others} == {32_768}
    assert calibration.token_count(open_source(moe).inventory, Settings()) == 32_768


def test_the_built_in_passages_are_at_most_five_eighths_and_share_nothing_with_the_scored_sample(source):
    assert [len(library_windows(source.tokenizer, (count, 64))) for count in (1, 9)] == [0, 5]
    whole = source.tokenizer.backend.decode(library_windows(source.tokenizer, (10**5, 64)).flatten())
    assert "get_forecast" in whole and "<|start|>assistant" in whole
    lines = [line.strip() for text in built_in_texts(source.tokenizer)[:2] for line in text.splitlines()]
    assert not [line for line in lines if len(line) > 30 and line[:40] in whole]


@pytest.mark.families
@pytest.mark.parametrize(
    ("positions", "settings", "shape"),
    [
        (4096, {}, (20, 1024)),
        (600, {}, (40, 512)),
        (4096, {"tokens": 8192}, (16, 512)),
        (4096, {"tokens": 4096}, (16, 256)),
        (4096, {"tokens": 8448}, (33, 256)),
        (4096, {"max_memory": "20GB"}, (40, 512)),
    ],
)
def test_the_default_text_has_windows_as_long_as_the_model_and_the_tokens_allow(
    dense, positions, settings, shape, tmp_path
):
    longer = tiny.edited(dense, tmp_path / "longer", max_position_embeddings=positions)
    source = open_source(longer, max_memory=settings.get("max_memory"))
    made = calibration.Calibrator(source, Settings(tokens=settings.get("tokens")), tmp_path, Reporter()).calibrate()
    assert made.windows.calibration.shape == shape and made.record.length == shape[1]


def test_an_earlier_releases_short_windows_stay_short(dense, tmp_path):
    source = open_source(tiny.edited(dense, tmp_path / "longer", max_position_embeddings=4096))
    saved = torch.randint(64, (32, 256), generator=torch.Generator().manual_seed(0))
    name = keys.released_text(source, "default", saved.shape, 0)
    save_atomically({"calibration": saved}, tmp_path / f"tokens-{name}.safetensors")
    made = calibration.Calibrator(source, Settings(tokens=8192), tmp_path, Reporter()).calibrate()
    assert made.windows.calibration.equal(saved)


def test_self_written_text_is_seeded(source):
    def write(seed):
        return sampling.write_text(source.model, source.tokenizer, (16, 64), seed, Workers(), Reporter())

    first = write(0)
    assert first.shape == (16, 64) and first.equal(write(0)) and not first.equal(write(1))


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "glm_moe_dsa", "lfm2_moe", "qwen3_5_moe", "gemma3"])
def test_cold_sampling_follows_the_whole_models_predictions(source_of, family, monkeypatch):
    dense = source_of(family)
    monkeypatch.setattr(sampling, "TOP_UP_SHARE", 0)
    monkeypatch.setattr(sampling, "TEMPERATURE", 1e-6)
    monkeypatch.setattr(sampling, "_prompts", lambda *_: ([first] for first in itertools.count(2)))
    source = open_source(dense)
    written = sampling.write_text(source.model, source.tokenizer, (8, 32), 0, Workers(), Reporter())
    follows = tiny.whole(dense)(written).logits[:, :-1].argmax(-1) == written[:, 1:]
    assert (follows | (written[:, :-1] == source.tokenizer.backend.eos_token_id)).all()


def test_the_top_up_picks_passages_that_reach_starved_experts():
    windows, chosen = torch.arange(400).view(4, 100), torch.arange(400).remainder(3).view(1, 4, 100, 1)
    assert sampling.starving_spans(windows, chosen, 3, 2) == []
    chosen[0, 2, 50:55] = 3
    (span,) = sampling.starving_spans(windows, chosen, 4, 2)
    assert set(range(250, 255)) <= set(span)


def test_a_model_too_large_to_sample_uses_the_named_data_set(dense, text, out, monkeypatch):
    monkeypatch.setattr(sampling, "is_practical", lambda *_, **__: False)
    with pytest.raises(bitwright.BitwrightError, match=r"pile-10k@\w{40}, cannot be reached. Give --calibration"):
        bitwright.quantize(dense, out, bpw=6)
    listener, fetched = Listener(), []

    def fetch(name, revision, _reporter):
        fetched.append((f"{name}@{revision}", any(name in notice for notice in listener.notices)))
        return text

    monkeypatch.setattr(calibration_text, "fetch_dataset", fetch)
    record = bitwright.plan(dense, bpw=6, tokens=512, reporter=listener).calibration
    assert fetched == [(calibration.DEFAULT_DATASET, True)]
    assert [(part.kind, part.tokens) for part in record.parts] == [("built-in", 256), ("dataset", 256)]
    again = [word for name in record.arguments for word in ("--calibration", name)]
    assert cli_json("plan", dense, "--bits", 4, "--tokens", 512, *again)["calibration"]["sha256"] == record.sha256


def test_a_template_that_refuses_a_lone_question_leaves_plain_prompts(dense):
    refusing, plain = (open_source(dense).tokenizer for _ in range(2))
    refusing.backend.chat_template, plain.backend.chat_template = "{{ raise_exception('no system message') }}", None
    found, expected = (list(itertools.islice(sampling._prompts(tokenizer, 0), 20)) for tokenizer in (refusing, plain))
    assert found == expected
