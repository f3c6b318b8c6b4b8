"""Calibration text given as Python objects."""

import json
from datetime import date
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from bitwright.calibrate.documents import documents_in, read_documents
from bitwright.errors import BitwrightError

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "héllo"}]
RENDERED = "<user>hi<assistant>héllo"


def render(messages):
    return "".join(f"<{message['role']}>{message['content']}" for message in messages)


def test_records_give_the_documents_of_their_json_lines(tmp_path):
    shared = {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "héllo"}]}
    records = ["one", " ", {"text": "two"}, {"text": None}, CHAT, shared, {"prompt": "hi", "completion": "héllo"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    expected = ["one", "two", RENDERED, RENDERED, RENDERED]
    assert documents_in(iter(records), render) == read_documents(tmp_path / "a.jsonl", render) == expected


def test_tuples_arrays_and_mappings_stand_for_lists_and_dicts():
    records = tuple(CHAT), {"messages": np.array(CHAT)}, MappingProxyType({"messages": CHAT, "day": date(2026, 1, 1)})
    assert documents_in(records, render) == [RENDERED] * 3


def test_images_are_paths_from_the_current_folder():
    pictured = []
    assert documents_in(["a", {"messages": CHAT, "image": Path("cat.png")}], render, pictured) == ["a", RENDERED]
    assert [(one.place, one.images) for one in pictured] == [("The item at index 1", [Path("cat.png")])]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (["a", {"body": "b"}], "index 1 has no text"),
        (["a", "b", [1, 2]], "index 2 has no text"),
        ([[{"role": "narrator", "content": "a"}]], "index 0 has a message with the role 'narrator'"),
        (["a", {"text": "b", "image": object()}], "index 1 cannot be read: it holds an object of type object"),
        ([b"a"], "index 0 cannot be read: it holds an object of type bytes"),
        ("text", "a single str"),
        ({"text": ["a"]}, "a single dict"),
    ],
)
def test_bad_items_are_named(records, message):
    with pytest.raises(BitwrightError, match=message):
        documents_in(records, render)
