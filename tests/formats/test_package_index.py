"""The converter is asked of the index that pip or uv would use. Every server here is on loopback."""

import base64
import hashlib
import io
import os
import socket
import sys
import threading

import pytest
from serving import serve

from bitwright import BitwrightError
from bitwright.formats.gguf import checkout
from bitwright.formats.gguf.convert import package_index

CONTENT = b"the archive"
PASSWORD = "Basic " + base64.b64encode(b"user:p@ss").decode()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A machine without settings for pip, uv or proxies."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "XDG_", "NETRC")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    pip_files = package_index._pip_files
    monkeypatch.setattr(package_index, "_pip_files", lambda: [file for file in pip_files() if tmp_path in file.parents])
    monkeypatch.setattr(package_index, "_settings_folders", lambda: ([tmp_path / "etc"], tmp_path / ".config"))
    monkeypatch.setattr(checkout, "SHA256", hashlib.sha256(CONTENT).hexdigest())
    monkeypatch.setattr(checkout, "is_offline_mode", lambda: False)
    return tmp_path


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def test_each_source_of_the_index_overrides_those_before_it(home, monkeypatch):
    assert package_index.index_url().host == "pypi.org"
    monkeypatch.setenv("PIP_CONFIG_FILE", str(home / "named.conf"))
    files = [
        ("etc/uv/uv.toml", 'index-url = "{}"'),
        (".config/uv/uv.toml", '[[index]]\nurl = "https://extra.invalid"\n[[index]]\nurl = "{}"\ndefault = true'),
        ("etc/pip/pip.conf", "[global]\nindex-url = {}"),
        (".pip/pip.conf", "[global]\nindex_url = {}"),
        (".config/pip/pip.conf", "[global]\nindex-url = {}"),
        ("venv/pip.conf", "[global]\nindex-url = {}"),
        ("named.conf", "[install]\nindex-url = {}\n[global]\nindex-url = https://other.invalid"),
    ]
    for number, (name, text) in enumerate(files):
        write(home / name, text.format(f"https://mirror.invalid/{number}%2B"))
        assert package_index.index_url() == f"https://mirror.invalid/{number}%2B/"
    for variable, label in (("UV_INDEX_URL", ""), ("UV_DEFAULT_INDEX", "company="), ("PIP_INDEX_URL", "")):
        monkeypatch.setenv(variable, f"{label}https://mirror.invalid/{variable}/")
        assert package_index.index_url() == f"https://mirror.invalid/{variable}/"


@pytest.mark.parametrize("kept_in", ["url", "netrc"])
@pytest.mark.parametrize("route", ["same server", "link to another", "redirect to another"])
def test_the_password_goes_to_the_mirror_and_no_further(home, monkeypatch, kept_in, route):
    def answer(request):
        if request.path.startswith("/simple/"):
            host = storage.url if route == "link to another" else mirror.url
            return request.reply(200, f"<a href='{host}/{checkout.ARCHIVE}'>x</a>".encode())
        return route == "redirect to another" and request.reply(302, Location=f"{storage.url}/{checkout.ARCHIVE}")

    (home / checkout.ARCHIVE).write_bytes(CONTENT)
    with serve(home) as storage, serve(home, answer) as mirror:
        userinfo = "user:p%40ss@" if kept_in == "url" else ""
        write(home / ".pip/pip.conf", f"[global]\nindex-url = {mirror.url.replace('//', '//' + userinfo)}/simple")
        write(home / "netrc", "" if userinfo else "machine 127.0.0.1 login user password p@ss")
        monkeypatch.setenv("NETRC", str(home / "netrc"))
        checkout._download(archive := io.BytesIO())
    assert archive.read() == CONTENT
    assert {headers["Authorization"] for _, headers in mirror.requests} == {PASSWORD}
    assert [headers["Authorization"] for _, headers in storage.requests] == ([] if route == "same server" else [None])


def test_pips_proxy_is_used(home, monkeypatch):
    with serve(home) as mirror, serve(home, lambda request: request.reply(418)) as proxy:
        write(home / ".pip/pip.conf", f"[global]\nindex-url = {mirror.url}\nproxy = {proxy.url}")
        with pytest.raises(BitwrightError, match="status 418"):
            checkout.find_checkout()
    assert not mirror.requests


def test_a_socks_proxy_is_asked_and_its_bad_answer_is_no_traceback(home, monkeypatch):
    greetings = []

    def answer_as_a_web_server():
        with proxy.accept()[0] as connection:
            greetings.append(connection.recv(3))
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as proxy, serve(home) as mirror:
        threading.Thread(target=answer_as_a_web_server, daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", mirror.url)
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.getsockname()[1]}")
        with pytest.raises(checkout.NoConverterError):
            checkout.find_checkout()
    assert greetings == [b"\x05\x01\x00"]


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("ALL_PROXY", "socks4://user:secret@127.0.0.1:1", "ALL_PROXY"),
        ("PIP_INDEX_URL", "http://user:secret#@127.0.0.1/simple", "no valid http"),
        ("PIP_INDEX_URL", "file:///wheels", "no valid http"),
        ("PIP_CERT", "absent.pem", "absent.pem cannot be read"),
        ("PIP_CONFIG_FILE", "broken.conf", "broken.conf are malformed"),
    ],
)
def test_a_bad_setting_is_named_without_its_password(home, monkeypatch, variable, value, words):
    monkeypatch.chdir(home)
    write(home / "broken.conf", "index-url = http://user:secret@127.0.0.1")
    with serve(home) as mirror, pytest.raises(checkout.NoConverterError, match=words) as refusal:
        monkeypatch.setenv("PIP_INDEX_URL", mirror.url)
        monkeypatch.setenv(variable, str(home / value) if variable == "PIP_CONFIG_FILE" else value)
        checkout.find_checkout()
    assert "secret" not in str(refusal.value)
    assert not mirror.requests
