"""`publish` puts an output's own files on a mock Hub, and nothing else."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from mock_hub import TOKEN, Repository, mock_hub
from running import cli, cli_json

import bitwright
from bitwright.formats.gguf.ollama.hub import hub_files


@pytest.fixture
def hub(monkeypatch):
    with mock_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


@pytest.fixture(scope="module")
def made(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    bitwright.quantize(dense, folder / "one", to="gguf", like="Q8_0", effort="quick", base_model="maker/Tiny")
    bitwright.quantize(dense, folder / "ladder", to="gguf", like=["Q8_0"], bpw=[7], effort="quick", name="Tiny")
    return folder


@pytest.fixture
def one(made, tmp_path):
    return shutil.copytree(made / "one", tmp_path / "one")


@pytest.fixture
def ladder(made, tmp_path):
    return shutil.copytree(made / "ladder", tmp_path / "ladder")


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def refusal(*arguments):
    return " ".join(cli("publish", *arguments, code=2).stderr.split())


def test_one_gguf_gets_a_name_that_runtimes_find_and_ollamas_files(hub, one):
    before = contents(one)
    (one / "notes.json").write_text("private")
    assert "is private" in " ".join(cli("publish", one, "hf.co/me/Tiny-GGUF").stdout.split())
    repository = hub.repositories["me/Tiny-GGUF"]
    files = repository.files
    assert repository.private and files["Tiny-Q8_0.gguf"] == before["model.gguf"]
    assert set(files) - {"system"} == {*before, "Tiny-Q8_0.gguf", "template", "params", ".gitattributes"} - {
        "model.gguf"
    }
    assert not any(b"model.gguf" in data for data in files.values())
    card = files["README.md"].decode()
    assert "llama-cli -hf me/Tiny-GGUF:Q8_0\n" in card and "ollama run hf.co/me/Tiny-GGUF:Q8_0\n" in card
    assert b'TEMPLATE """' + files["template"] + b'"""' in before["Modelfile"]
    assert json.loads(files["params"])["repeat_penalty"] == 1
    assert before.items() <= contents(one).items()


def test_an_interrupted_ladder_resumes_and_its_card_comes_last(hub, ladder):
    before = contents(ladder)
    hub.before_commit = lambda repository: 500 if repository.commits else None
    assert "Run the same command again" in refusal(ladder, "me/Tiny", "--public")
    repository = hub.repositories["me/Tiny"]
    assert "README.md" not in repository.files and len(repository.commits) == 1

    hub.before_commit = lambda _: None
    (result,) = cli_json("publish", ladder, "me/Tiny", "--public")["repositories"]
    assert [file["path"] for file in result["files"] if file["action"] == "keep"] == repository.commits[0]
    assert len(hub.stored) == 2 and repository.commits[-1][-1] == "README.md" and not repository.private
    card = repository.files["README.md"].decode()
    assert "OWNER/" not in card and "hf download me/Tiny " in card and "-hf me/Tiny:7bpw\n" in card
    assert "ollama run hf.co/me/Tiny:Tiny-7bpw.gguf\n" in card
    del before["README.md"]
    assert before.items() <= repository.files.items()

    commits = len(repository.commits)
    cli("publish", ladder, "me/Tiny", "--public")
    assert len(repository.commits) == commits


def test_a_dry_run_changes_nothing_and_needs_no_token(hub, one, monkeypatch):
    monkeypatch.setattr("bitwright.commands.publish.get_token", lambda: None)
    before = contents(one)
    assert "Tiny-Q8_0.gguf" in cli("publish", one, "me/Tiny", "--dry-run").stdout
    assert "hf auth login" in refusal(one, "me/Tiny")
    assert not hub.repositories and contents(one) == before


def test_only_files_from_this_folder_are_replaced_unasked(hub, one):
    bitwright.publish(one, "me/Tiny")
    files = hub.repositories["me/Tiny"].files
    files["theirs.txt"] = b"kept"
    card = one / "README.md"
    card.write_text(card.read_text() + "Thanks to all.\n")
    bitwright.publish(one, "me/Tiny")
    assert files["README.md"].endswith(b"Thanks to all.\n")

    files["README.md"] = b"edited on the Hub"
    assert "README.md" in refusal(one, "me/Tiny") and files["README.md"] == b"edited on the Hub"
    cli("publish", one, "me/Tiny", "--overwrite")
    assert files["README.md"].endswith(b"Thanks to all.\n") and files["theirs.txt"] == b"kept"


def test_a_commit_from_elsewhere_in_between_is_not_overwritten(hub, one):
    def someone_commits(repository):
        if len(repository.commits) == 1:
            repository.commits.append(["README.md"])
            repository.files["README.md"] = b"theirs"

    hub.before_commit = someone_commits
    refusal(one, "me/Tiny")
    assert hub.repositories["me/Tiny"].files["README.md"] == b"theirs"


def test_nothing_is_shown_to_the_public_unasked(hub, one):
    hub.repositories["me/open"] = Repository(private=False)
    assert "Add --public" in refusal(one, "me/open")
    hub.repositories["me/mixed"] = Repository(private=True, files={"data.csv": b"private"})
    assert "data.csv" in refusal(one, "me/mixed", "--public")
    assert not any(repository.commits for repository in hub.repositories.values())

    bitwright.publish(one, "me/Tiny")
    bitwright.publish(one, "me/Tiny", public=True)
    assert not hub.repositories["me/Tiny"].private


def test_the_hubs_refusals_are_explained(hub, one, monkeypatch):
    hub.repositories["me/picky"] = Repository(private=True, files={".gitignore": b"Modelfile"})
    assert "did not take Modelfile" in refusal(one, "me/picky")
    monkeypatch.setenv("HF_TOKEN", "hf_only_reads")
    assert "token that may write" in refusal(one, "me/Tiny")


def edit_manifest(folder, **changes):
    file = folder / "bitwright_manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def link_out(folder):
    (folder.parent / "secret").write_text("private")
    (folder / "Modelfile").unlink()
    (folder / "Modelfile").symlink_to(folder.parent / "secret")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_manifest(folder, passed=False, failures=["It gave NaN."]), "It gave NaN."),
        (lambda folder: edit_manifest(folder, written={"../secret": 1}), "leads out of"),
        (link_out, "leads out of"),
        (lambda folder: (folder / "model.gguf").write_bytes(b"GGUF"), "size at which it was checked"),
        (lambda folder: (folder / "model.gguf").unlink(), "model.gguf is missing"),
        (lambda folder: (folder / "bitwright_manifest.json").unlink(), "quantize or convert wrote"),
    ],
)
def test_an_unsound_output_is_refused_before_the_hub_is_changed(hub, one, spoil, message):
    spoil(one)
    assert message in refusal(one, "me/Tiny") and not hub.repositories


@pytest.mark.parametrize(("name", "message"), [("Tiny", "owner/Tiny"), ("me/a b", "not a Hub id")])
def test_a_wrong_id_is_refused(hub, one, name, message):
    assert message in refusal(one, name)


def test_an_output_of_an_earlier_release_is_told_how_to_become_publishable(hub):
    assert "quantize --plan" in refusal(Path(__file__).parents[1] / "stored/0.3.0/output", "me/Tiny")


def test_each_mlx_size_gets_a_repository(hub, dense, out):
    bitwright.quantize(dense, out, to="mlx", bpw=[5, 6.5], effort="quick", name="Tiny")
    bitwright.publish(out, "me/Tiny-mlx")
    assert list(hub.repositories) == ["me/Tiny-mlx-5bpw", "me/Tiny-mlx-6.5bpw"]
    files = hub.repositories["me/Tiny-mlx-6.5bpw"].files
    assert files["model.safetensors"] == (out / "Tiny-6.5bpw/model.safetensors").read_bytes()
    assert {"config.json", "tokenizer.json"} <= set(files)
    assert b"mlx_lm.chat --model me/Tiny-mlx-6.5bpw\n" in files["README.md"]


def test_a_modelfile_as_a_user_edits_it_gives_ollamas_files():
    modelfile = (
        'FROM ./a.gguf\n# PARAMETER top_k 1\nTEMPLATE """a\nSYSTEM b\n"""\nsystem Be brief.\n'
        'PARAMETER stop "<|end|>"\nPARAMETER stop ###\nparameter  top_k 20\nPARAMETER top_p .9\n'
    )
    files = hub_files(modelfile, "Modelfile")
    assert (files["template"], files["system"]) == ("a\nSYSTEM b\n", "Be brief.")
    assert json.loads(files["params"]) == {"stop": ["<|end|>", "###"], "top_k": 20, "top_p": 0.9}
