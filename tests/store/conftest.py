import pytest
import sparse

from bitwright.store import http


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return sparse.write(tmp_path_factory.mktemp("remote") / "model", *sparse.small_moe())


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(http, "time", type("Clock", (), {"sleep": waits.append}))
    return waits
