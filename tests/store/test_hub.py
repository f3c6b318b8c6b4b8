"""Servers that stall, limit or deny, and the Hub's cache. Every server is on loopback."""

import shutil
import time
from pathlib import Path

import huggingface_hub
import pytest
from running import Listener, cli
from serving import COMMIT, serve

import bitwright
from bitwright.calibrate.documents import fetch_dataset
from bitwright.store import http
from bitwright.store.locate import open_store

QUICK = {"bits": 4, "effort": "quick"}


@pytest.mark.parametrize(("below", "revision"), [("", ""), ("/bf16/chat", "@refs/pr/1")])
def test_a_rerun_offline_gives_the_same_files(dense, hub, tmp_path, below, revision):
    source = shutil.copytree(dense, f"{tmp_path}/repository{below}")
    Path(source, "README.md").write_text("---\nlicense: mit\n---\n")
    name = f"owner/model{below}{revision}"
    with hub(tmp_path / "repository"):
        online = bitwright.quantize(name, tmp_path / "online", **QUICK)
    offline = bitwright.quantize(name, tmp_path / "offline", **QUICK)
    assert (offline.plan.source.name, offline.plan.source.revision) == (f"owner/model{below}", COMMIT)
    assert "base_model: owner/model\n" in (offline.output / "README.md").read_text()
    for file in ("model.safetensors", "README.md"):
        assert (online.output / file).read_bytes() == (offline.output / file).read_bytes()
    with pytest.raises(bitwright.BitwrightError, match=f"The cache has owner/model{below}@{COMMIT}"):
        bitwright.audit(f"owner/model{below}@other")


def test_only_the_files_that_an_output_needs_are_downloaded(dense, hub, tmp_path, out):
    source, heard = shutil.copytree(dense, tmp_path / "repository"), Listener()
    (source / "tables").mkdir()
    for name in ("tables/kana.json", "chats.json"):
        (source / name).write_text("{}")
    (source / "preprocessor_config.json").write_text('{"table_file": "tables/kana.json"}')
    with hub(source) as server:
        bitwright.quantize("owner/model", out, reporter=heard, **QUICK)
    assert (out / "tables/kana.json").exists() and not any("chats" in path for path, _ in server.requests)
    assert any("Not copied: chats.json. " in notice for notice in heard.notices)


def test_a_data_set_is_found_offline(hub, tmp_path):
    (data := tmp_path / "repository" / "data").mkdir(parents=True)
    for split in ("test", "train"):
        (data / f"{split}.txt").write_text(split)
    with hub(data.parent) as server:
        online = fetch_dataset("owner/model", None, listener := Listener())
    assert "Of the 2 data files of owner/model, only data/train.txt is read" in listener.notices[0]
    assert all("/datasets/" in path for path, _ in server.requests)
    assert online.read_text() == "train" and fetch_dataset("owner/model", None, listener) == online


def test_a_folder_of_a_data_set(dense, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language in ("de", "en"):
        (folder := tmp_path / "repository" / language).mkdir(parents=True)
        (folder / "train.csv").write_text("text\n" + f"{language} " * 99)
    with hub(folder.parent):
        plans = [bitwright.plan(dense, bits=4, tokens=32, calibration=name) for name in ("owner/model/en", folder)]
    assert plans[0].calibration.kind == "dataset" and plans[0].calibration.sha256 == plans[1].calibration.sha256


def test_a_gguf_in_a_subfolder_online_cached_and_offline(dense, hub, tmp_path):
    made = bitwright.quantize(dense, tmp_path / "repository/Q8", to="gguf", bits="Q8_0", effort="quick")

    def kl(name):
        return bitwright.compare(dense, name, windows=2).artifacts[0].kl

    with hub(made.output.parent) as server:
        found = [kl("owner/model/Q8/model.gguf"), kl("owner/model/Q8/model.gguf")]
        found.append(kl(f"{server.url}/owner/model/tree/main/Q8"))
    assert {*found, kl("owner/model/Q8/model.gguf"), kl("owner/model/Q8")} == {kl(made.output)}


def test_the_wrong_folder_of_a_repository(folder, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with hub(folder.parent) as server:
        with pytest.raises(bitwright.BitwrightError, match="Check the path"):
            bitwright.audit(f"{(tmp_path / 'local').mkdir() or 'local'}/mistyped/folder")
        assert not server.requests
        for name, message in (("owner/model", "such as owner/model/model"), ("owner/model/x", "has no folder x")):
            with pytest.raises(bitwright.BitwrightError, match=message):
                bitwright.audit(name)


def test_a_failure_of_xet_is_one_error(folder, hub, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Data processing error: CAS service error\nand a trace")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with hub(folder), pytest.raises(bitwright.BitwrightError, match=r"CAS service error\. Check the network"):
        open_store("owner/model").on_disk(["config.json"])


def test_a_rate_limit_that_ends_a_download_is_named(folder, hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    limited = hub(folder, lambda request: request.command == "HEAD" and request.reply(429))
    with limited, pytest.raises(bitwright.BitwrightError, match="429 Too Many Requests"):
        open_store("owner/model").on_disk(["config.json"])


def test_the_hubs_rate_limit_is_waited_out_aloud(folder, hub, waits):
    with hub(folder, lambda request: not waits and request.reply(429, RateLimit='"api";r=0;t=240')):
        assert "limits the rate" in cli("audit", "owner/model").stderr
    assert waits == [241]


def test_a_wait_of_hours_is_refused(folder, waits):
    with serve(folder, lambda request: request.reply(429, Retry_After=7200)) as server:
        assert "Try again in 7200 seconds" in cli("audit", server.url, code=2).stderr
    assert not waits


def test_a_gated_models_files_are_denied_and_not_absent(folder, hub):
    with hub(folder, lambda request: "/resolve/" in request.path and request.reply(403)):
        assert "hf auth login" in cli("audit", "owner/model", code=2).stderr


def test_403_for_absent_files_gives_the_result_of_404(folder, tmp_path):
    partial = shutil.copytree(folder, tmp_path / "partial")
    max(partial.glob("*.safetensors")).unlink()

    def findings(status):
        with serve(
            partial, lambda request: not (partial / request.path[1:]).exists() and request.reply(status)
        ) as server:
            return [finding.code for finding in bitwright.audit(server.url).findings]

    assert findings(403) == findings(404) != []
    with serve(folder, lambda request: request.reply(403)) as server:
        assert "denied" in cli("audit", server.url, code=2).stderr


@pytest.mark.parametrize("manner", ["silent", "stops", "trickles"])
def test_a_stalled_server_is_told_of_and_given_up(folder, waits, monkeypatch, manner):
    def stall(request):
        if manner != "silent":
            request.reply(200, Content_Length=1000)
        for _ in range(100):
            time.sleep(0.02)
            request.wfile.write(b" " if manner == "trickles" else b"")
        return True

    monkeypatch.setattr(http, "SILENT_SECONDS", (0.1, 0.1, 0.1))
    with serve(folder, stall) as server:
        said = cli("audit", server.url, code=2).stderr
    assert said.startswith("Note: Waiting for") and "after 3 tries: the server does not answer in time" in said
