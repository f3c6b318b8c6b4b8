"""A worker's view of its caller's source."""

import pytest

from bitwright.errors import SourceChangedError
from bitwright.store.mirror import Host, Mirror
from bitwright.store.watched import WatchedStore

WEIGHTS = "model.safetensors"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "model/tokenizer").mkdir(parents=True)
    (tmp_path / "model/tokenizer/vocab.txt").write_text("words")
    (tmp_path / "model" / WEIGHTS).write_bytes(b"first")
    return WatchedStore(tmp_path / "model").on_disk([WEIGHTS])


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "work")


@pytest.fixture
def mirror(host, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return Mirror(lambda subject, *arguments: getattr(host, subject)(*arguments), None, "test")


def test_a_shared_folder_that_is_saved_over_is_noticed_on_both_sides(source, host, mirror):
    shared = mirror.find(*host.name(source))
    assert shared.folder == source.folder
    (source.folder / WEIGHTS).write_bytes(b"the second")
    with pytest.raises(SourceChangedError):
        shared.read_range(WEIGHTS, 0, 5)
    with pytest.raises(SourceChangedError):
        host.name(source)


def test_a_worker_without_the_folder_gets_files_of_subfolders(source, host, mirror):
    *description, _shared_folder = host.name(source)
    copies = mirror.find(*description, None).on_disk(["tokenizer/vocab.txt"])
    assert copies.folder != source.folder
    assert copies.read("tokenizer/vocab.txt") == b"words"
