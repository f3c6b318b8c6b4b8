"""The Hub's redirects to its CDN, and the proxy settings of the environment."""

import socketserver
import threading

import pytest
from huggingface_hub import constants
from serving import serve

import bitwright
from bitwright.store.locate import open_store

SHARD = "model-00001-of-00002.safetensors"


def test_a_signed_link_is_reused_until_it_expires(folder, monkeypatch):
    def sign(request):
        return SHARD in request.path and request.reply(302, Location=f"{cdn.url}/{SHARD}?signature={valid}")

    def check_signature(request):
        return not request.path.endswith(f"={valid}") and request.reply(403)

    with serve(folder, check_signature) as cdn, serve(folder, sign) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        store = open_store("owner/model")
        for valid in ("first", "second"):  # noqa: B007 - the servers read it
            data = b"".join(store.read_range(SHARD, start, 10).data for start in range(0, 50, 10))
            assert data == (folder / SHARD).read_bytes()[:50]
    assert sum(SHARD in path for path, _ in hub.requests) == 2 and len(cdn.requests) == 11
    assert not any("Authorization" in headers for _, headers in cdn.requests)


def test_a_plain_servers_redirect_is_followed_anew_since_it_may_move(folder):
    with serve(folder) as other, serve(folder, lambda it: it.reply(302, Location=other.url + it.path)) as server:
        store = open_store(server.url)
        assert store.read_range(SHARD, 0, 8).data == store.read_range(SHARD, 0, 8).data
    assert len(server.requests) == 2


def test_a_socks_proxy_that_answers_nonsense_is_one_error(monkeypatch, waits):
    class Nonsense(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(64)
            self.request.sendall(b"HTTP/1.1 400 Bad Request")

    with socketserver.TCPServer(("127.0.0.1", 0), Nonsense) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{proxy.server_address[1]}"
        monkeypatch.setenv("http_proxy", f"socks5://{address}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(bitwright.BitwrightError, match=r"Cannot reach .* Malformed reply"):
            bitwright.audit(f"http://{address}/model")
        proxy.shutdown()


def test_an_unusable_proxy_setting_is_one_error(monkeypatch):
    monkeypatch.setenv("all_proxy", "gopher://ann:password@127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(bitwright.BitwrightError, match="Check that ALL_PROXY") as caught:
        open_store("http://127.0.0.1:9/model")
    assert "ann" not in str(caught.value).replace("cannot", "")
