import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from huggingface_hub import constants
from serving import COMMIT, serve

import bitwright
from bitwright.store import http


@pytest.fixture
def use_as_hub(monkeypatch):
    def use(server):
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_test")

    return use


def tokens(server):
    return {headers.get("Authorization") for _, headers in server.requests}


def test_a_url_gives_the_folders_result_by_range(folder):
    with serve(folder) as server:
        remote = bitwright.audit(server.url)
    (ours,), (theirs,) = remote.checkpoint_audit.tensors, bitwright.audit(folder).checkpoint_audit.tensors
    first, last = ours.tensor_byte_range
    assert ours.model_copy(update={"range_http_status": None, "content_range": None}) == theirs
    assert ours.content_range == f"bytes {first}-{last}/{(folder / ours.shard).stat().st_size}"
    assert all("Range" in headers for path, headers in server.requests if path.endswith(".safetensors"))
    assert not remote.findings and remote.bytes_read == server.sent < 20_000


def test_a_hub_id_is_pinned_to_a_commit(folder, use_as_hub):
    with serve(folder) as hub:
        use_as_hub(hub)
        assert bitwright.audit("owner/model@refs/pr/1").revision == COMMIT
    first, *rest = (path for path, _ in hub.requests)
    assert first.endswith("/revision/refs/pr/1") and all(COMMIT in path for path in rest)
    assert tokens(hub) == {"Bearer hf_test"}


def test_the_token_goes_to_the_hub_alone(folder, use_as_hub):
    with serve(folder) as other:

        def redirect(request):
            return request.path.endswith(".safetensors") and request.reply(302, Location=other.url + request.path)

        with serve(folder, redirect) as hub:
            use_as_hub(hub)
            assert bitwright.audit("owner/model").passed and bitwright.audit(other.url).passed
    assert tokens(hub) == {"Bearer hf_test"} and tokens(other) == {None}


def test_offline_mode_asks_no_one_and_uses_the_cache(folder, use_as_hub, monkeypatch, tmp_path):
    with serve(folder) as hub:
        use_as_hub(hub)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(bitwright.BitwrightError, match="offline"):
            bitwright.audit("owner/model")
        shutil.copytree(folder, tmp_path / "models--owner--model/snapshots" / COMMIT)
        (tmp_path / "models--owner--model/refs").mkdir()
        (tmp_path / "models--owner--model/refs/main").write_text(COMMIT)
        assert bitwright.audit("owner/model").revision == COMMIT
    assert not hub.requests


@pytest.mark.parametrize(("status", "message"), [(404, "Check the spelling"), (401, "hf auth login")])
def test_a_mistyped_or_gated_model(folder, use_as_hub, status, message):
    with serve(folder, lambda request: request.reply(status)) as hub:
        use_as_hub(hub)
        with pytest.raises(bitwright.BitwrightError, match=message):
            bitwright.audit("owner/model")
    assert len(hub.requests) == 1


def test_transient_failures_are_retried(folder, waits):
    seen = Counter()

    def flaky(request):
        key = request.path, request.headers.get("Range")
        seen[key] += 1
        if seen[key] <= 2:
            return request.reply(429, Retry_After=7) if seen[key] == 1 else request.reply(503)
        request.close_connection = seen[key] <= 4
        if seen[key] == 4 and not key[1]:
            request.reply(200, b"{", Content_Length=100)
        return request.close_connection

    with serve(folder, flaky) as server:
        assert bitwright.audit(server.url).checkpoint_audit.aggregate.tensor_count == 1
    assert waits[0] == 7 and waits[1] < waits[2] < waits[3]


def test_a_server_that_stays_down_is_given_up(folder, waits):
    with serve(folder, lambda request: request.reply(500)) as server, pytest.raises(bitwright.BitwrightError) as caught:
        bitwright.audit(server.url)
    assert "HTTP 500" in str(caught.value) and len(server.requests) == http.ATTEMPTS


def test_a_server_that_ignores_range_is_not_read_on(folder):
    def whole_file(request):
        if "Range" in request.headers:
            request.reply(200, Content_Length=1 << 30)
            for _ in range(1 << 10):
                request.wfile.write(bytes(1 << 20))
                request.server.sent += 1 << 20

    with serve(folder, whole_file) as server, pytest.raises(bitwright.BitwrightError, match="ignores Range"):
        bitwright.audit(server.url)
    assert server.sent < 64 << 20


@pytest.mark.parametrize("stated", ["bytes 1-8/999", "bytes 0-6/999", "", "bytes */999"])
def test_a_wrong_content_range_is_refused(folder, stated):
    def lie(request):
        return "Range" in request.headers and request.reply(206, bytes(8), Content_Range=stated)

    with serve(folder, lie) as server, pytest.raises(bitwright.BitwrightError, match="Content-Range"):
        bitwright.audit(server.url)


@pytest.mark.system
@pytest.mark.parametrize("command", ["audit", "inspect"])
def test_a_755_gb_checkpoint_costs_only_its_headers_and_no_torch(glm, command):
    with serve(glm) as server:
        arguments = [sys.executable, "-X", "importtime", "-m", "bitwright", command, server.url, "--json"]
        run = subprocess.run(arguments, capture_output=True, text=True, check=True)
    result = json.loads(run.stdout)
    assert server.sent < 30_000_000 and " torch\n" not in run.stderr
    if command == "audit":
        aggregate = result["checkpointAudit"]["aggregate"]
        assert [aggregate[key] for key in ("tensorCount", "firstLayer", "lastLayer")] == [76, 3, 78]
        assert [finding["code"] for finding in result["findings"]] == ["bias-fragile"]
    else:
        assert (result["counts"]["shards"], result["counts"]["stored_tensors"]) == (141, 118_629)
        assert result["bytes"] == pytest.approx(755.6e9, rel=1e-3)


@pytest.mark.parametrize("to", ["mlx", "jang"])
def test_an_impossible_budget_downloads_no_weights(dense, use_as_hub, out, to):
    with serve(dense) as hub:
        use_as_hub(hub)
        with pytest.raises(bitwright.BitwrightError, match="cannot be met"):
            bitwright.quantize("owner/model", out, to=to, bpw=1)
    assert hub.sent < 10_000
