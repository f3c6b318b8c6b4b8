"""Output folders that are there already, and terminals that lack characters."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sparse

import bitwright
from bitwright.pipeline import writing
from bitwright.store import staging

QUICK = {"bits": 4, "effort": "quick"}


@pytest.fixture(params=["mount point", "link", "current folder", "unwritable parent"])
def volume(request, tmp_path, monkeypatch):
    """An empty folder that cannot be replaced, and beside which nothing belongs."""
    folder = tmp_path / "parent" / "volume"
    folder.parent.mkdir()
    if request.param == "link":
        (tmp_path / "disk").mkdir()
        folder.symlink_to(tmp_path / "disk")
        return folder
    folder.mkdir()
    if request.param == "current folder":
        monkeypatch.chdir(folder)
        return Path()
    if request.param == "mount point":
        (folder / "lost+found").mkdir()
        monkeypatch.setattr(os.path, "ismount", lambda path: path == folder)
    else:  # root may write anywhere
        monkeypatch.setattr(os, "access", lambda path, _: path != folder.parent)
    return folder


def test_a_folder_is_filled_from_within_and_resumes_there(dense, volume, tmp_path, monkeypatch):
    inode = volume.stat().st_ino
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(writing, "copy_side_files", None)
        bitwright.quantize(dense, volume, **QUICK)
    assert {file.name for file in volume.iterdir()} - {"lost+found"} == {".bitwright-work"}
    bitwright.quantize(dense, volume, **QUICK)
    assert bitwright.audit(volume).passed and volume.stat().st_ino == inode and not list(volume.glob(".*"))
    assert [path.name for path in (tmp_path / "parent").iterdir()] == ["volume"]
    with pytest.raises(bitwright.BitwrightError, match="already exists"):
        bitwright.quantize(dense, volume, **QUICK)


def test_files_that_appear_in_the_folder_are_kept_and_so_are_ours(tmp_path):
    with pytest.raises(bitwright.BitwrightError, match="finished output is"), staging.staged_folder(tmp_path) as folder:
        (folder / "config.json").write_text("ours")
        (tmp_path / "config.json").write_text("theirs")
    assert sorted(file.read_text() for file in tmp_path.rglob("config.json")) == ["ours", "theirs"]


def test_an_unwritable_work_folder_names_the_flag(dense, out, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.setattr(os, "access", lambda path, _: path != work)
    with pytest.raises(bitwright.BitwrightError, match=r"cannot be written.*--work-dir"):
        bitwright.quantize(dense, out, work_dir=work, **QUICK)


def test_a_full_disk_names_what_needs_less(tmp_path):
    with pytest.raises(bitwright.BitwrightError, match=r"another disk, or ask for less\.$"):
        staging.check_space({tmp_path: 2**62}, ", or ask for less")


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_narrow_stdout(tmp_path, encoding):
    folder = sparse.write(tmp_path / "模型", *sparse.small_moe())

    def run(*arguments):
        command, narrow = [sys.executable, "-m", "bitwright", *arguments], {"PYTHONIOENCODING": encoding}
        return subprocess.run(command, capture_output=True, env=os.environ | narrow)

    shown, refused = run("inspect", folder), run("audit", folder / "无")
    assert (shown.returncode, refused.returncode) == (0, 2)
    assert rb"\u6a21\u578b" in shown.stdout and rb"\u65e0" in refused.stderr
    assert json.loads(run("inspect", folder, "--json").stdout)["name"] == "模型"
