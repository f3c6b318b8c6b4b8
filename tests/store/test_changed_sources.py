"""A model that is saved over, or replaced at its URL, during a run or between two."""

import json
import os
import shutil

import pytest
import tiny
import torch
from running import Listener, open_source
from safetensors.torch import load_file, save
from serving import serve

import bitwright
from bitwright.errors import SourceChangedError
from bitwright.store.layout import read_checkpoint
from bitwright.store.stream import StreamedStore
from bitwright.store.tensors import StoredTensors

QUICK = {"bits": 8, "effort": "quick"}
WEIGHTS = "model.safetensors"
NAME = "model.layers.0.mlp.down_proj.weight"
VALIDATORS = [("ETag",), ("Last_Modified",), ()]


@pytest.fixture
def source(dense, tmp_path):
    return shutil.copytree(dense, tmp_path / "source")


def retrained(folder, rows=slice(None)):
    """Return the bytes of weights that differ only in some rows of one matrix."""
    tensors = {name: value.clone() for name, value in load_file(folder / WEIGHTS).items()}
    tensors[NAME][rows] *= -1
    return save(tensors, {"format": "pt"})


def save_over(file, data, manner="in place"):
    before = file.stat()
    if manner == "by rename":
        file.with_name("new").write_bytes(data)
        file.with_name("new").replace(file)
    else:
        file.write_bytes(data)
    if manner == "keeping the date":
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


class At(Listener):
    """Does something when a stage begins."""

    def __init__(self, title, action):
        super().__init__()
        self.title = title
        self.action = action

    def stage(self, title, total):
        if title == self.title and title not in self.stages:
            self.action()
        return super().stage(title, total)


def stream_of(server, work):
    """Return a streamed store that has room for the whole model."""
    stream = StreamedStore(read_checkpoint(server.url))
    stream.open(work, 1 << 20)
    stream.resize(1 << 30)
    return stream


def content(stream):
    stream.read_into(WEIGHTS, 0, buffer := memoryview(bytearray(stream.sizes[WEIGHTS])))
    return bytes(buffer)


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("manner", ["in place", "by rename", "keeping the date"])
def test_no_read_gives_weights_that_were_saved_over(source, manner, hashed):
    checkpoint = read_checkpoint(source)
    if hashed:
        checkpoint.store.sha256(WEIGHTS)
    save_over(source / WEIGHTS, retrained(source), manner)
    with pytest.raises(SourceChangedError, match=r"model\.safetensors has changed"):
        StoredTensors(checkpoint).load(NAME)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "chat_template.jinja", "special_tokens_map.json"])
def test_a_side_file_that_is_changed_or_added_is_noticed(source, file):
    opened = open_source(source)
    with (source / file).open("a") as edited:
        edited.write(" ")
    with pytest.raises(SourceChangedError, match=file):
        opened.check_unchanged()


def test_what_leaves_the_model_as_it_was_stops_nothing(source, tmp_path):
    opened = open_source(source)
    (tmp_path / "link").hardlink_to(source / WEIGHTS)
    opened.check_unchanged()
    assert opened.identified().record.sha256[WEIGHTS]
    for file in (WEIGHTS, "config.json", "tokenizer.json"):
        save_over(source / file, (source / file).read_bytes(), "by rename")
    for file in ("README.md", "log.json"):
        (source / file).write_text("{}")
    opened.check_unchanged()
    assert opened.local.load(NAME).equal(load_file(source / WEIGHTS)[NAME])


def test_side_file_hashes_follow_what_shapes_an_output(source):
    def changed_by(file, text):
        before = open_source(source).side_file_hashes
        (source / file).write_text(text)
        return {name for name, _ in before.items() ^ open_source(source).side_file_hashes.items()}

    assert changed_by("chat_template.jinja", "new") == {"chat_template.jinja"}
    assert changed_by("README.md", "---\nlicense: mit\n---\n") == {"README.md"}
    assert changed_by("README.md", "---\nlicense: mit\n---\nMore words.") == changed_by("log.json", "{}") == set()


def test_no_work_is_saved_from_the_wrong_weights(source, tmp_path, out):
    old, new = (source / WEIGHTS).read_bytes(), retrained(source)
    expected = bitwright.quantize(source, tmp_path / "expected", **QUICK)
    with pytest.raises(SourceChangedError):
        bitwright.quantize(source, out, reporter=At("Rounding", lambda: save_over(source / WEIGHTS, new)), **QUICK)
    assert not out.exists()
    save_over(source / WEIGHTS, old)
    bitwright.quantize(source, out, **QUICK)
    assert (out / WEIGHTS).read_bytes() == (expected.output / WEIGHTS).read_bytes()


def test_an_adapter_that_is_saved_over_gives_no_output(dense, tmp_path, out):
    def factors(value):
        width, module = tiny.config(dense)["hidden_size"], "base_model.model.model.layers.0.self_attn.q_proj"
        shapes = {f"{module}.lora_A.weight": (2, width), f"{module}.lora_B.weight": (width, 2)}
        return save({name: torch.full(shape, value) for name, shape in shapes.items()})

    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    (file := adapter / "adapter_model.safetensors").write_bytes(factors(0.1))
    trainer = At("Rounding", lambda: save_over(file, factors(0.2)))
    with pytest.raises(SourceChangedError, match="adapter_model"):
        bitwright.quantize(dense, out, adapter=adapter, reporter=trainer, **QUICK)
    assert not out.exists()


def test_a_model_that_is_replaced_at_its_url_while_rounding_gives_no_output(source, out):
    publisher = At("Rounding", lambda: save_over(source / WEIGHTS, retrained(source), "by rename"))
    with serve(source) as server, pytest.raises(SourceChangedError):
        bitwright.quantize(server.url, out, reporter=publisher, **QUICK)
    assert not out.exists()


@pytest.mark.parametrize("validators", VALIDATORS)
def test_a_rerun_reads_the_model_that_the_server_has_now(source, tmp_path, validators):
    with serve(source, validators=validators) as server:
        first = stream_of(server, tmp_path)
        assert content(first) == (source / WEIGHTS).read_bytes()
        (stamp := first.folder_in(tmp_path) / "checked-values").touch()
        new = retrained(source, slice(3, 4))
        save_over(source / WEIGHTS, new, "in place" if "ETag" in validators else "keeping the date")
        second = stream_of(server, tmp_path)
        assert content(second) == new and second.sha256(WEIGHTS) != first.sha256(WEIGHTS) and not stamp.exists()


@pytest.mark.system
@pytest.mark.parametrize("validators", VALIDATORS)
@pytest.mark.parametrize("file", [WEIGHTS, "config.json", "tokenizer_config.json"])
def test_a_model_that_is_replaced_after_it_was_fetched_is_noticed(source, tmp_path, validators, file):
    with serve(source, validators=validators) as server:
        content(stream := stream_of(server, tmp_path))
        stream.check_unchanged()
        save_over(source / file, retrained(source) if file == WEIGHTS else b"{}")
        with pytest.raises(SourceChangedError, match=f"{file} has changed"):
            stream.check_unchanged()


def test_a_touched_file_or_a_model_that_was_taken_down_stops_nothing(source, tmp_path):
    with serve(source) as server:
        expected = content(stream := stream_of(server, tmp_path))
        os.utime(source / WEIGHTS, (1e9, 1e9))
        stream.check_unchanged()
        shutil.rmtree(source)
        stream.check_unchanged()
        assert content(stream) == expected


@pytest.mark.parametrize("validators", [("ETag",), ()])
def test_a_mix_from_the_first_read_is_refused_before_any_work(source, out, validators):
    def replace_once_read(_request):
        if "Checking the weights" in heard.stages and server.sent > len(new) * 0.8 and not replaced:
            replaced.append(save_over(source / WEIGHTS, new, "by rename"))

    tensors = {name: -value for name, value in load_file(source / WEIGHTS).items()}
    new, heard, replaced = save(tensors, {"format": "pt"}), Listener(), []
    with serve(source, replace_once_read, validators=validators) as server, pytest.raises(SourceChangedError):
        bitwright.quantize(server.url, out, reporter=heard, **QUICK)
    assert "Rounding" not in heard.stages and not out.exists()
