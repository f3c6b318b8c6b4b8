"""Records in each layout and container, and what is said of those that cannot be used."""

import bz2
import gzip
import json
from datetime import date
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from reading import read

from bitwright import textfiles
from bitwright.calibrate.layouts import OddRecordError, read_record
from bitwright.errors import BitwrightError

ASKED, ANSWERED = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "héllo"}
SYSTEM, OTHER = {"role": "system", "content": "Be kind."}, {"role": "assistant", "content": "no"}
CHAT, RENDERED = [ASKED, ANSWERED], "<user>hi<assistant>héllo"
SHARED = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "héllo"}]
RESPONSE = {"choices": [{"index": 0, "message": ANSWERED | {"refusal": None}}]}
EXCHANGES = [
    CHAT,
    {"messages": CHAT},
    {" Messages": json.dumps(CHAT)},
    {"messages": repr(CHAT)},
    {"conversations": SHARED},
    {"conversation": [{"input": "hi", "output": "héllo"}]},
    {"texts": [{"user": "hi", "assistant": "héllo"}]},
    {"dialog": ["hi", "héllo"]},
    {"contents": [{"role": "user", "parts": [{"text": "hi"}]}, {"role": "model", "parts": [{"text": "héllo"}]}]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "h"}, "i"]}, ANSWERED]},
    {"prompt": "hi", "completion": "héllo", "label": True},
    {"prompt": [ASKED], "completion": [ANSWERED]},
    {"prompt": "hi", "completions": ["héllo"], "labels": [True]},
    {"prompt": "hi", "chosen": "héllo", "rejected": "no"},
    {"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [OTHER]},
    {"prompt": "hi", "chosen": CHAT, "rejected": [ASKED, OTHER]},
    {"chosen": CHAT, "rejected": [ASKED, OTHER]},
    {"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": OTHER},
    {"input": {"messages": [ASKED]}, "preferred_output": [ANSWERED], "non_preferred_output": [OTHER]},
    {"request": {"model": "m", "messages": [ASKED]}, "response": RESPONSE},
    {"custom_id": "1", "body": {"messages": [ASKED]}, "response": {"body": RESPONSE}},
    {"instruction": "hi", "input": "", "output": "héllo"},
    {"instruction": "hi", "context": "", "response": "héllo"},
    {"system_prompt": "", "question": "hi", "response": "héllo"},
    {"input": "hi", "output": "héllo"},
    {"query": "hi", "response": "héllo"},
    {"problem": "hi", "solution": "héllo"},
    {"question": "hi", "answers": {"text": ["héllo"], "answer_start": [0]}},
    {"text": "", "prompt": "", "completion": "", "question": "hi", "answer": "héllo"},
    {"image": "a.png", "question": "hi", "answer": "héllo"},
    {"image": "a.png", "conversations": [{"from": "human", "value": "<image>hi"}, SHARED[1]]},
    {"images": ["a.png"], "prompt": [{"role": "user", "content": [{"type": "image"}, "hi"]}], "completion": [ANSWERED]},
]
OTHERS = [
    ({"text": "a\u2028b"}, "a\u2028b"),
    ("plain", "plain"),
    ({"text": "cut \ud83d"}, "cut \ufffd"),
    ({"segments": [{"label": True, "text": "a"}, {"label": False, "text": "b"}]}, "ab"),
    ({"chosen": "all of it", "rejected": "no"}, "all of it"),
    ({"chat": "USER: hi"}, "USER: hi"),
    ({"prompt": "hi"}, "<user>hi"),
    ({"prompt": "[1, 2]", "completion": '{"a": 1}'}, '<user>[1, 2]<assistant>{"a": 1}'),
    ({"question": "Which?", "choices": ["a", "b"], "answer": 0}, "<user>Which?\na\nb<assistant>0"),
    ({"instruction": "Add.", "input": "1 2", "output": "3"}, "<user>Add.\n1 2<assistant>3"),
    ({"system": "Be kind.", "conversations": SHARED}, f"<system>Be kind.{RENDERED}"),
    ({"messages": [SYSTEM, *CHAT], "system": "Be kind."}, f"<system>Be kind.{RENDERED}"),
    (
        {"instruction": "hi", "output": "héllo", "system": "Be kind.", "history": [["a", "b"]]},
        f"<system>Be kind.<user>a<assistant>b{RENDERED}",
    ),
    ({"image": "a.png", "caption": "A cat."}, "<user><assistant>A cat."),
]


def lines(path, records):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize(("record", "expected"), [*((record, RENDERED) for record in EXCHANGES), *OTHERS])
def test_a_layout_gives_its_text_in_any_container(tmp_path, record, expected):
    (tmp_path / "a.json").write_text(json.dumps([record] * 2, indent=1))
    for source in (lines(tmp_path / "a.jsonl", [record] * 2), tmp_path / "a.json", iter([record] * 2)):
        assert read(source) == (f"{expected}\n\n{expected}", [])


def test_calls_tools_and_reasoning_take_one_form():
    function, arguments = {"name": "depth", "parameters": {}}, {"river": "green"}
    called = {"name": "depth", "arguments": json.dumps(arguments)}
    thought = {"role": "assistant", "content": None, "reasoning_content": "Hm."}
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "depth", "input": arguments}]
    records = [
        {"messages": [thought | {"tool_calls": [{"function": called}]}], "tools": [{"function": function}]},
        {"messages": [thought | {"function_call": called}], "functions": [function]},
        {"messages": [{"role": "assistant", "content": parts}], "tools": json.dumps([function])},
    ]
    for found in (read_record(record).content for record in records):
        assert found.tools == [{"type": "function", "function": function}]
        assert found.messages[0]["tool_calls"][0]["function"] == {"name": "depth", "arguments": arguments}
        assert (found.messages[0]["content"], found.messages[0]["thinking"]) == ("", "Hm.")


@pytest.mark.parametrize(
    ("record", "image"),
    [
        ({"text": "a", "image": {"bytes": b"png", "path": "a.png"}}, b"png"),
        ([{"role": "user", "content": [{"type": "image", "path": "a.png"}]}], "a.png"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,x"}}]}], "data:,x"),
    ],
)
def test_images_are_found(record, image):
    assert read_record(record).images == [image]


_KEYS = st.sampled_from(
    [
        "messages",
        "role",
        "content",
        "type",
        "text",
        "prompt",
        "completion",
        "chosen",
        "tools",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "image",
        "body",
        "choices",
        "message",
        "history",
        "system",
        "input",
        "thinking",
    ]
)
_VALUES = st.recursive(
    st.sampled_from([None, 0, True, "", "user", "assistant", "image", "tool_use", "[1]", "{}", "some text"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=4),
)


@given(st.dictionaries(_KEYS, _VALUES, max_size=4), st.dictionaries(_KEYS, _VALUES, max_size=3))
def test_no_record_stops_the_others(record, turn):
    text, _ = read(["a", record, record | {"messages": [ASKED, ANSWERED | turn]}, "b"])
    assert text.startswith("a\n\n") and text.endswith("\n\nb")


def test_python_objects_stand_for_lists_and_dicts():
    mapping = MappingProxyType({"messages": CHAT, "day": date(2026, 1, 1), "system": float("nan")})
    assert read((tuple(CHAT), {"messages": np.array(CHAT), "image": Path("a.png")}, mapping))[0].count(RENDERED) == 3


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ('{"tex', "is not valid JSON"),
        ('{"body": "b"}', "has no text in its fields (body)"),
        ("[1, 2]", "has no text"),
        (json.dumps({"messages": json.dumps(CHAT)[:-9]}), "has no text in its fields (messages)"),
        ('[{"role": "narrator", "content": "a"}]', "has a message with the role 'narrator'"),
        (json.dumps({"text": "x" * 2000}), "is too long"),
    ],
)
@pytest.mark.parametrize("line", [1, 3])
def test_an_odd_line_is_skipped_and_named(tmp_path, odd, said, line):
    rows = ['{"text": "a"}', '{"text": null}', '{"text": "b"}']
    (tmp_path / "a.jsonl").write_text("\n".join([*rows[: line - 1], odd, *rows[line - 1 :]]))
    text, (notice,) = read(tmp_path / "a.jsonl", memory=64_000)
    assert text == "a\n\nb" and "Skipped 1 of 3 records" in notice and f"line {line} {said}" in notice


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n{"body": "b"}\n{"body": "c"}', "2 of 3 records .* line 2 has no text"),
        (b'[\n{"text": "a"},\n{"text" "b"},\n{"text": "c"}\n]', "not valid JSON at line 3"),
        (b'[{"text": "a"},', "cut short"),
        (b"\xe9a", "UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "without a byte-order mark"),
        (gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "Fetch it again"),
    ],
)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(BitwrightError, match=message):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(("given", "message"), [([b"a"], "index 0 has no text"), ({"text": ["a"]}, "a single dict")])
def test_unusable_objects_are_refused(given, message):
    with pytest.raises(BitwrightError, match=message):
        read(given)


def test_prose_that_is_not_read_is_named():
    prose = "The river rose, and the town moved its market uphill."
    _, (notice,) = read([{"text": "a", "id": "x" * 50, "notes": prose}, {"text": prose, "output": prose}])
    assert notice.endswith("fields that are not read: notes (1).")
    with pytest.raises(OddRecordError, match="without content"):
        read_record([{"role": "user", "said": prose}])


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        lambda rows: json.dumps(rows, indent=2),
        lambda rows: json.dumps({"version": "1.0", "data": rows}, indent=2),
        lambda rows: "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n",
        lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
        lambda rows: "\r\n\r\n".join(map(json.dumps, rows)),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_of_any_shape_is_read_across_chunks(tmp_path, monkeypatch, write, encoding):
    monkeypatch.setattr(textfiles, "CHUNK", 61)
    texts = [f'{n} "é" ]}},\n' * n + "." for n in range(20)]
    (tmp_path / "a.json").write_bytes(write([{"text": text, "ok": True} for text in texts]).encode(encoding))
    assert read(tmp_path / "a.json", memory=64_000) == ("\n\n".join(texts), [])


@pytest.mark.parametrize("record", [CHAT, {"messages": CHAT}])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_of_one_conversation(tmp_path, record, indent):
    (tmp_path / "a.json").write_text(json.dumps(record, indent=indent))
    assert read(tmp_path / "a.json") == (RENDERED, [])


@pytest.mark.parametrize(
    ("suffix", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("zst", lambda b: pyarrow.compress(b, "zstd"))]
)
def test_compressed_files(tmp_path, suffix, pack):
    (tmp_path / f"a.jsonl.{suffix}").write_bytes(pack('{"text": "one"}\n{"text": "two"}'.encode("utf-16")))
    assert read(tmp_path / f"a.jsonl.{suffix}") == ("one\n\ntwo", [])


def test_parquet_and_a_saved_data_set(tmp_path):
    import datasets

    rows = {"text": ["one", None, None], "messages": [None, None, [ASKED, ANSWERED | {"name": "x"}]]}
    parquet.write_table(pyarrow.table(rows), tmp_path / "a [1].parquet")
    splits = {"train": datasets.Dataset.from_dict(rows), "test": datasets.Dataset.from_dict({"text": ["unseen"]})}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a [1].parquet") == read(splits["train"]) == (f"one\n\n{RENDERED}", [])
    text, (notice,) = read(tmp_path / "saved")
    assert text == f"one\n\n{RENDERED}" and "not read: test/" in notice
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "a [1].parquet").read_bytes()[:-9])
    with pytest.raises(BitwrightError, match="not a readable Parquet"):
        read(tmp_path / "cut.parquet")


def test_a_data_set_that_holds_each_message_and_tool_as_json(tmp_path):
    import datasets

    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    rows = [{"messages": [ASKED, call], "tools": [{"name": "f"}]}]
    features = datasets.Features(dict.fromkeys(rows[0], datasets.List(datasets.Json())))
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[0] == read(rows)[0]


def test_a_folder_is_its_files_in_order(tmp_path):
    with pytest.raises(BitwrightError, match="has no file of text"):
        read(tmp_path)
    lines(tmp_path / "more" / "chat.jsonl", [CHAT])
    files = {"b.py": b"two", "a.txt": b"one", "README.md": b"card", ".hidden": b"no", "a.png": b"\0", "c.pdf": b"\0"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    text, (notice,) = read(tmp_path)
    assert text == f"one\n\ntwo\n\n{RENDERED}" and "Skipped 1 of 4 files" in notice and "c.pdf is binary" in notice


def test_a_linked_folder_is_read(tmp_path):
    lines(tmp_path / "texts" / "a.jsonl", ["one"])
    (tmp_path / "texts" / "more").symlink_to(lines(tmp_path / "elsewhere" / "b.jsonl", ["two"]).parent)
    assert read(tmp_path / "texts") == ("one\n\ntwo", [])
