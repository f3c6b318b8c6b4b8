"""A source on a server, within a limit on the disk."""

import json
import os
import re
import shutil

import pytest
import tiny
import torch
from huggingface_hub import constants
from running import Listener, cli, folder_bytes
from safetensors.torch import save_file
from serving import COMMIT, serve

import bitwright
from bitwright.store import chunks, http, scratch
from bitwright.store.layout import read_checkpoint
from bitwright.store.stream import StreamedStore

SETTINGS = {"bpw": 4.5, "tokens": 256}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streamed") / "source"
    model = tiny.build("qwen3_moe", num_hidden_layers=6, num_experts=16, moe_intermediate_size=128)
    model.save_pretrained(folder, max_shard_size="4MB")
    tiny.save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def expected(source, tmp_path_factory):
    return bitwright.quantize(source, tmp_path_factory.mktemp("local") / "out", **SETTINGS)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """And with memory for a fifth of the source."""
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(chunks, "MEMORY_BYTES", 2_000_000)


def assert_same(found, expected):
    assert found.manifest.source.sha256 == expected.manifest.source.sha256
    assert found.comparison.artifacts[0].kl == expected.comparison.artifacts[0].kl
    for name in (*expected.files, "config.json", *expected.manifest.side_files):
        assert (found.output / name).read_bytes() == (expected.output / name).read_bytes(), name


@pytest.mark.system
def test_twice_the_limit_is_read_at_most_five_times(source, expected, tmp_path, out, monkeypatch):
    sizes, commit, work, limit = [], scratch.commit, tmp_path / "work", folder_bytes(source) // 2
    monkeypatch.setattr(scratch, "commit", lambda *names: sizes.append(folder_bytes(work)) or commit(*names))
    with serve(source, lambda _: len(server.requests) % 64 == 0 and sizes.append(folder_bytes(work))) as server:
        assert_same(bitwright.quantize(server.url, out, max_disk=limit, work_dir=work, **SETTINGS), expected)
    assert (
        0.8 * limit < max(sizes) <= limit
        and server.sent <= 5 * folder_bytes(source)
        and not list(work.glob("source-*"))
    )


def test_the_last_norm_is_fetched_alone_and_held_to_the_first_read(tmp_path):
    folder = tiny.make(tmp_path / "source", num_hidden_layers=12)
    norm, buffer = read_checkpoint(folder).tensors["model.norm.weight"], memoryview(bytearray(64))
    with serve(folder) as server:
        stream = StreamedStore(read_checkpoint(server.url))
        stream.open(tmp_path, 10_000)
        stream.read_into(norm.file, norm.start, buffer)
        data = (folder / norm.file).read_bytes()
        assert buffer == data[norm.start : norm.start + 64] and server.sent < len(data) / 4
        stream._previews[norm.file][norm.start] = bytes(64)  # as if it had been damaged on the way
        with pytest.raises(bitwright.BitwrightError, match="damaged on the way"):
            stream.sha256(norm.file)


def test_a_block_that_is_read_ahead_is_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "MEMORY_BYTES", 2**14)
    block, blocks = 2**19, 24
    save_file({"weights": torch.zeros(block * blocks, dtype=torch.uint8)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    with serve(tmp_path) as server:
        stream = StreamedStore(read_checkpoint(server.url))
        stream.open(tmp_path, block)
        stream.resize(10 * block)
        for layer in range(blocks - 1):
            for index in (layer, layer + 1, layer):  # the pass, reading ahead, and pricing
                stream.read_into("model.safetensors", index * block, memoryview(bytearray(block)))
    assert server.sent < 1.05 * block * blocks


@pytest.mark.system
def test_without_a_limit_it_is_read_once_and_a_dropped_connection_loses_nothing(source, expected, out):
    def drop(handler):
        if down and server.sent > 0.6 * folder_bytes(source):
            handler.close_connection = True
            return True
        return None

    with serve(source, drop) as server:
        down = True
        with pytest.raises(bitwright.BitwrightError, match="Cannot reach"):
            bitwright.quantize(server.url, out, **SETTINGS)
        down = False
        assert_same(bitwright.quantize(server.url, out, **SETTINGS), expected)
    assert server.sent < 1.4 * folder_bytes(source) and [path.name for path in out.parent.iterdir()] == [out.name]


@pytest.mark.system
def test_a_source_that_changes_between_reads_is_noticed(source, tmp_path, out):
    class Meddler(Listener):
        def stage(self, title, total):
            if title == "Measuring":
                for shard in copy.glob("*.safetensors"):
                    data = shard.read_bytes()
                    shard.write_bytes(data[:100_000] + bytes(len(data) - 100_000))
            return super().stage(title, total)

    copy = shutil.copytree(source, tmp_path / "copy")
    with serve(copy) as server, pytest.raises(bitwright.BitwrightError, match="has changed since it was first read"):
        bitwright.quantize(server.url, out, max_disk=folder_bytes(source) // 2, reporter=Meddler(), **SETTINGS)


def test_a_hub_model_is_held_to_its_hashes_and_stays_out_of_the_cache(dense, tmp_path, out, monkeypatch):
    def describe(handler):
        siblings = [{"rfilename": file.name, "lfs": {"sha256": "0" * 64}} for file in dense.iterdir()]
        return "/api/" in handler.path and handler.reply(
            200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode()
        )

    snapshot = tmp_path / "cache/models--owner--model/snapshots" / COMMIT
    shutil.copytree(dense, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    with serve(dense, describe) as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": tmp_path / "cache",
        }.items():
            monkeypatch.setattr(constants, name, value)
        with pytest.raises(bitwright.BitwrightError, match="does not have the SHA-256 that the Hub states"):
            bitwright.quantize("owner/model", out, bits=4, effort="quick", max_disk="50MB")
    assert not list(snapshot.glob("*.safetensors"))


@pytest.mark.families
@pytest.mark.parametrize("to", ["gguf", "compressed-tensors"])
def test_other_formats_find_the_tokenizer_of_a_server_that_lists_nothing(dense, tmp_path, to):
    settings = {"to": to, "bits": 8, "effort": "quick", "name": "tiny"}
    with serve(dense) as server:
        found = bitwright.quantize(server.url, tmp_path / "far", **settings)
    local = bitwright.quantize(dense, tmp_path / "near", **settings)
    assert found.comparison.artifacts[0].kl == local.comparison.artifacts[0].kl
    assert found.manifest.side_files == local.manifest.side_files


def test_too_small_a_limit_is_refused_before_any_weight_is_read(source, out):
    with serve(source) as server:
        refusal = cli("quantize", server.url, "-o", out, "--bits", 4, "--max-disk", "1MB", code=2).stderr
    assert (
        re.search(r"needs about .* --max-disk is 1", " ".join(refusal.split()))
        and server.sent < folder_bytes(source) / 20
    )


def test_a_cache_keeps_part_of_a_file_that_is_read_again_and_again(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "MEMORY_BYTES", 2**14)
    data, fetched = os.urandom(100 * 2**14 + 5), []

    def fetch(_file, start, length):
        fetched.append(length)
        return data[start : start + length]

    cache = chunks.ChunkCache(tmp_path, {"file": len(data)}, fetch)
    cache.resize(50 * 2**14, 4 * 2**14)
    for _ in range(3):
        for start in range(0, len(data), 30_000):
            cache.read_into("file", start, buffer := memoryview(bytearray(min(30_000, len(data) - start))))
            assert buffer == data[start : start + 30_000] and folder_bytes(tmp_path) <= 50 * 2**14
    assert sum(fetched) < 2.1 * len(data)
