"""Which files and settings of a source may go into an output."""

import re
from pathlib import Path

import pytest
import sentencepiece
import tiny
import transformers

from bitwright.store.http import HttpStore
from bitwright.store.known_files import is_known
from bitwright.store.privacy import files_named_in, public_sentencepiece, public_settings, without_locations


def test_every_vocabulary_file_of_transformers_is_known():
    names = set()
    for source in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        for table in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", source.read_text(encoding="utf-8"), re.DOTALL):
            names.update(re.findall(r': "([^"]+)"', table))
    assert len(names) > 20 and [name for name in names if not is_known(name)] == []


def test_licences_and_rare_vocabularies_are_known_and_lookalikes_are_not():
    wanted = ["LICENSE", "LICENSE-CODE", "LICENSE.APACHE", "MODEL_LICENSE.md", "Model License.pdf", "licence.txt"]
    wanted += ["Tongyi Qianwen LICENSE AGREEMENT", "Notice", "NOTICE.md", "THIRD_PARTY_NOTICES.md", "COPYING.LESSER"]
    wanted += ["USE_POLICY.md", "LICENSE-2.0.txt", "tokenizer.model.v3", "hy.tiktoken", "jp_spiece.model"]
    others = ["license_plates.txt", "LICENSE_KEY", "licenses.json", "notices.jsonl", "notice_to_patients.txt"]
    others += ["chats.json", "params.json", "training_config.json", "prompt.jinja", "churn.model", "tokens.json"]
    others += ["tokenizer_training_data.json", "vocab_notes.txt", ".env", "._hy.tiktoken"]
    assert [name for name in wanted + others if is_known(name)] == wanted


@pytest.mark.parametrize(
    "entry",
    [
        {"_name_or_path": "owner/model"},
        {"model_name": "/home/ann/model"},
        {"origin": "C:\\Users\\ann"},
        {"origin": "\\\\server\\share"},
        {"origin": "~/model"},
        {"origin": "../model"},
        {"origin": "s3://bucket/model"},
        {"command": "train.py --data=/mnt/ann/chats"},
        {"merged_from": ["owner/model", "/home/ann/model"]},
        {"/home/ann/model": 0.5},
        {"vocab_file": "/vocab.json"},
        {"tokenizer_file": "runs/3/tokenizer.json"},
        {"output_dir": "run3"},
        {"train_file": "chats.json"},
        {"dataset": "ann/chats"},
        {"hostname": "gpu7"},
        {"token": "abc"},
        {"hub_token": "abc"},
        {"note": "hf_" + "a" * 34},
    ],
)
def test_a_private_entry_is_dropped_at_any_depth(entry):
    settings = {"size": 1, **entry, "text_config": {"parts": [{"size": 2, **entry}]}}
    assert public_settings(settings) == {"size": 1, "text_config": {"parts": [{"size": 2}]}}


def test_what_a_loader_reads_is_kept():
    settings = {
        "chat_template": "{# see https://example.org/a/b #}",
        "additional_special_tokens": ["/think", "/a/b/", "</s>"],
        "added_tokens_decoder": {"7": {"content": "https://"}},
        "output_end_token": "</output>",
        "stop_strings": ["./"],
        "drop_path": 0.1,
        "tokenizer_file": None,
        "vocab_file": "words/mine.bpe",
        "merges_file": "merges.txt",
        "data_format": "channels_first",
        "ssm_cache_dtype": "torch.float32",
        "audio_tokenizer_name_or_path": "owner/codec",
        "pattern": r"(?i:\s|'s)| ?[^\s]+[\r\n/]*",
        "auto_map": {"AutoConfig": "owner/model--configuration.Config"},
        "quantization_config": {"ignore": [r"re:.*layers\.\d+\.gate$", r"re:\.mlp"]},
    }
    assert public_settings(settings, ["words/mine.bpe"]) == settings


def test_a_config_names_no_file_outside_its_folder_and_no_data():
    settings = {"vocab_file": "/old/place/mine.bpe", "table": "./maps/kana.json", "extra_file": "../secret.json"}
    settings |= {"other_file": "/etc/passwd", "train_file": "chats.json", "args": {"file": "chats.json"}}
    settings |= {"model_file": "model.py", "env_file": ".env", "bos_token": "a.txt"}
    assert list(files_named_in(settings)) == ["mine.bpe", "maps/kana.json"]


def test_a_sentencepiece_model_loses_its_paths_and_splits_as_before(tmp_path):
    text = "\n".join(tiny.words(20, seed) for seed in range(50))
    (corpus := tmp_path / "corpus.txt").write_text(text)
    sentencepiece.SentencePieceTrainer.train(
        input=corpus, model_prefix=tmp_path / "made", vocab_size=60, hard_vocab_limit=False, minloglevel=2
    )
    private = (tmp_path / "made.model").read_bytes()
    public = public_sentencepiece(private)
    assert tmp_path.name.encode() in private and tmp_path.name.encode() not in public
    before, after = (sentencepiece.SentencePieceProcessor(model_proto=data) for data in (private, public))
    assert after.encode(text) == before.encode(text)
    assert public_sentencepiece(b"IQ== 0\nIg== 1\n") == b"IQ== 0\nIg== 1\n"  # tiktoken's file has the same suffix


def test_a_message_keeps_only_the_last_part_of_each_location():
    message = "cannot open '/home/ann/out/model.gguf' or https://ann:pw@host/a/b.gguf?sig=1 as 4/64 and/or Q4_K"
    assert without_locations(message) == "cannot open 'model.gguf' or b.gguf as 4/64 and/or Q4_K"


@pytest.mark.parametrize(
    ("path", "name"), [("", "model"), ("/team/My%20Model/?sig=1", "My Model"), ("/owner/tiny/resolve/main", "tiny")]
)
def test_a_url_is_published_as_its_last_folder(path, name):
    assert HttpStore(f"http://ann:password@127.0.0.1:9{path}").public_name == name
