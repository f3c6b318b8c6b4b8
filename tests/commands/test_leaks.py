"""Secrets are planted around a model, and every byte of every output is searched for them."""

import json
import shutil

import pytest
import sparse
import tiny
import torch
from running import Listener
from safetensors.torch import save_file
from serving import serve
from transformers import AutoTokenizer

import bitwright

SECRET = "patient4711"
QUICK = {"bits": 8, "effort": "quick"}
PRIVATE_FILES = ("chats.json", "args.json", "prompt.jinja", "license_plates.txt", "runs/events.json", ".env")


def edit_json(file, **settings):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


def plant(folder):
    """Give a model's folder what training leaves in it, and two files that an output needs."""
    (folder / "runs").mkdir()
    for name in PRIVATE_FILES:
        (folder / name).write_text(json.dumps([f"{SECRET} {tiny.words(40, seed)}" for seed in range(20)]))
    (folder.parent / "outside.json").write_text(SECRET)
    (folder / "linked.json").symlink_to(folder.parent / "outside.json")
    (folder / "LICENSE-MODEL").write_text("terms")
    (folder / "kana.table").write_text("a vocabulary")
    (folder / "README.md").write_text(f"---\nlicense: mit\nbase_model: {folder}\n---\nTrained on {SECRET}.")
    paths = {"_name_or_path": str(folder), "model_name": str(folder), "train_file": "chats.json"}
    edit_json(folder / "config.json", **paths, notes={"origin": {"_name_or_path": f"{SECRET}/model"}})
    edit_json(folder / "generation_config.json", **paths)
    edit_json(folder / "preprocessor_config.json", cache_dir=str(folder), table_file="kana.table")
    edit_json(
        folder / "tokenizer_config.json",
        name_or_path=str(folder),
        special_tokens_map_file=str(folder / "special_tokens_map.json"),
        token=f"hf_{SECRET}",
        more_files=["../outside.json", "linked.json"],
    )
    return folder


@pytest.fixture(scope="module")
def source(source_of, tmp_path_factory):
    return plant(shutil.copytree(source_of("qwen3"), tmp_path_factory.mktemp(SECRET) / "source"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / SECRET / "out"


def assert_clean(folder, *more):
    secrets = [secret.encode() for secret in (SECRET, "pytest-", *more)]
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert [(file.name, secret) for file in files for secret in secrets if secret in file.read_bytes()] == []
    assert {"LICENSE-MODEL", "kana.table"} <= {file.name for file in files}


def not_copied(listener):
    (notice,) = (notice for notice in listener.notices if "Not copied" in notice)
    return set(notice.partition("Not copied: ")[2].partition(". Copy")[0].split(", "))


@pytest.mark.parametrize("to", ["mlx", "gguf", "jang", "autoround", "compressed-tensors", "cactus"])
def test_no_format_holds_a_secret(source, out, to):
    heard = Listener()
    text = {"calibration": source / "chats.json", "tokens": 128} if to == "mlx" else {"effort": "quick"}
    bitwright.quantize(source, out, to=to, bits=4, reporter=heard, **text)
    assert_clean(out)
    assert not_copied(heard) == {*PRIVATE_FILES[:4], "linked.json", "runs/"}
    assert AutoTokenizer.from_pretrained(out).get_vocab() == AutoTokenizer.from_pretrained(source).get_vocab()


def test_nor_does_a_ladder(source, out):
    heard = Listener()
    bitwright.quantize(source, out, to="gguf", like=["Q4_0", "Q8_0"], effort="quick", reporter=heard)
    assert_clean(out)
    assert "args.json" in not_copied(heard)


@pytest.mark.parametrize("to", ["float", "mlx"])
def test_nor_does_a_conversion(source, out, to):
    bitwright.convert(source, out, to=to, pins=[] if to == "float" else ["*down_proj*=8"])
    assert_clean(out)


def test_nor_does_a_vision_models_projector(source_of, converter, tmp_path, out):
    source = plant(shutil.copytree(source_of("idefics3"), tmp_path / SECRET / "source"))
    edit_json(source / "preprocessor_config.json", image_mean=[0.5] * 3, image_std=[0.5] * 3)
    assert bitwright.quantize(source, out, to="gguf", **QUICK).projector
    assert_clean(out)


def test_nor_does_a_loaded_model(source, out):
    bitwright.quantize(tiny.whole(source), out, tokenizer=AutoTokenizer.from_pretrained(source), **QUICK)
    assert_clean(out)


def test_nor_does_a_model_behind_a_url(source, tmp_path, out):
    served = shutil.copytree(source, tmp_path / "www" / SECRET / "tuned")
    (served / "linked.json").unlink()
    with serve(tmp_path / "www") as server:
        result = bitwright.quantize(f"{server.url}/{SECRET}/tuned", out, **QUICK)
    assert_clean(out, "127.0.0.1")
    assert result.manifest.source.name == "tuned"


def test_nor_does_an_adapters_folder(dense, source, tmp_path, out):
    ignored = shutil.ignore_patterns("config.json", "*.safetensors")
    adapter = shutil.copytree(source, tmp_path / SECRET / "lora", symlinks=True, ignore=ignored)
    edit_json(adapter / "adapter_config.json", peft_type="LORA", r=2, lora_alpha=2, base_model_name_or_path=str(dense))
    width = tiny.config(dense)["hidden_size"]
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": torch.ones(2, width), f"{module}.lora_B.weight": torch.ones(width, 2) / 99}
    save_file(factors, adapter / "adapter_model.safetensors")
    heard = Listener()
    bitwright.quantize(adapter, out, reporter=heard, **QUICK)
    assert_clean(out)
    assert "lora/chats.json" in not_copied(heard) and "license: mit" in (out / "README.md").read_text()


def test_nor_does_a_repair_which_keeps_the_models_code(tmp_path, out):
    source = plant(sparse.write(tmp_path / "source", *sparse.small_moe()))
    edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    (source / "modeling.py").write_text("from .layers import Layer\n")
    (source / "layers.py").write_text("")
    (source / "train.py").write_text(SECRET)
    heard = Listener()
    assert bitwright.audit(source, fix=True, output=out, reporter=heard).passed
    assert_clean(out)
    assert {file.name for file in out.glob("*.py")} == {"modeling.py", "layers.py"} and "train.py" in not_copied(heard)
    assert (out / "README.md").read_text() == "---\nlicense: mit\n---\n"


def test_calibration_text_stays_behind_though_a_config_names_it(dense, tmp_path, out):
    source = shutil.copytree(dense, tmp_path / "source")
    (source / "words.txt").write_text(tiny.words(500))
    edit_json(source / "tokenizer_config.json", words_file="words.txt")
    bitwright.quantize(source, out, bits=8, calibration=source / "words.txt", tokens=64)
    assert not (out / "words.txt").exists()
