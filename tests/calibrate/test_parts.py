"""Typed parts give what they hold, and never their JSON source."""

import json

import pytest
from reading import read

from bitwright.calibrate.layouts import read_record

TEXT = {"type": "text", "value": "hi"}
CALL = {"name": "depth", "arguments": {"river": "green"}}


def message(content, role="assistant"):
    return read_record([{"role": role, "content": content}]).content.messages[0]


@pytest.mark.parametrize(
    "content",
    [
        [TEXT],
        TEXT,
        json.dumps([TEXT]),
        repr([TEXT]),
        [{"value": "hi"}],
        [{"Type": "Text", "text": None, "Value": "hi"}],
        [{"type": "text", "text": {"value": "hi", "annotations": []}}],
        [{"type": "output_text", "text": "hi"}, {"type": "text"}],
        [{"type": "refusal", "refusal": "hi"}],
        [{"type": "redacted_thinking", "data": "x"}, {"type": "video_url", "value": "a.mp4"}, TEXT],
        [{"file_data": {"file_uri": "a.pdf"}}, {"text": "hi"}],
        [{"type": "document", "source": {"type": "text", "data": "hi"}}],
        [{"type": "tool_result", "content": [{"type": "image", "source": {"data": "x"}}, TEXT]}],
        [{"toolResult": {"content": [{"text": "hi"}]}}],
    ],
)
def test_a_part_gives_its_text(content):
    assert message(content)["content"] == "hi"


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": json.dumps(CALL)}],
        [{"text": "Hm.", "thought": True}, {"functionCall": {"name": "depth", "args": CALL["arguments"]}}],
        [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"toolUse": CALL}],
        [{"type": "reasoning", "text": "Hm."}, {"type": "tool-call", "toolName": "depth", "args": CALL["arguments"]}],
    ],
)
def test_reasoning_and_calls_take_one_form(parts):
    found = message(parts)
    assert (found["content"], found["reasoning"], found["tool_calls"][0]["function"]) == ("", "Hm.", CALL)


@pytest.mark.parametrize(
    ("part", "image"),
    [
        ({"type": "image_url", "value": "a.png"}, "a.png"),
        ({"image": "a.png"}, "a.png"),
        ({"inline_data": {"mime_type": "image/png", "data": "AA"}}, "data:;base64,AA"),
    ],
)
def test_an_image_is_no_text(part, image):
    example = read_record([{"role": "user", "content": [part, TEXT]}])
    assert example.images == [image] and example.content.messages[0]["content"] == "hi"


def test_parts_are_read_outside_messages():
    record = {"system": [TEXT], "prompt": [{"type": "image", "value": "a.png"}, TEXT], "completion": json.dumps([TEXT])}
    assert read([record]) == ("<system>hi<user>hi<assistant>hi", []) and read_record(record).images == ["a.png"]


def test_data_stays_json():
    entities, files = [{"type": "PERSON", "value": "Ada"}], [{"type": "file", "name": "a"}]
    assert message(files, "tool")["content"] == json.dumps(files[0])
    assert message(json.dumps(entities))["content"] == json.dumps(entities)
    assert message({"depth": 3})["content"] == '{"depth": 3}'
    assert read([{"input": "hi", "output": entities}])[0] == f"<user>hi<assistant>{json.dumps(entities[0])}"


@pytest.mark.parametrize("part", [{"type": "hologram", "value": "x"}, {"type": "text", "body": "x"}, {"blob": "x"}])
def test_a_record_with_an_unknown_part_is_skipped_and_named(part):
    text, notices = read(["a", [{"role": "user", "content": [TEXT, part]}]])
    assert text == "a" and "index 1 has a part" in notices[0]
