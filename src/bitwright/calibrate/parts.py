"""Recognize the parts of a message's content, as chat APIs and fine-tuning libraries write them."""

import re
from enum import Enum, auto
from typing import Any, NamedTuple


class Kind(Enum):
    """A part of a message holds one of these kinds of content."""

    TEXT = auto()
    REASONING = auto()
    IMAGE = auto()
    TOOL_CALL = auto()
    TOOL_RESULT = auto()
    #: Audio, video, files and markers give no tokens of text.
    OTHER = auto()


class MessagePart(NamedTuple):
    """This is one part of a message's content, in a form that is the same for every API."""

    kind: Kind
    #: What the part holds. For a call, this has a name and arguments.
    value: Any


# All names are as `_normal` gives them.
_TYPES = {
    **dict.fromkeys(("text", "inputtext", "outputtext", "summarytext", "reasoningtext", "refusal"), Kind.TEXT),
    **dict.fromkeys(("thinking", "reasoning", "reasoningcontent"), Kind.REASONING),
    **dict.fromkeys(("image", "imageurl", "inputimage"), Kind.IMAGE),
    **dict.fromkeys(("tooluse", "servertooluse", "toolcall", "toolcalls", "functioncall"), Kind.TOOL_CALL),
    **dict.fromkeys(("toolresult", "toolresponse", "functionresponse", "functioncalloutput"), Kind.TOOL_RESULT),
    **dict.fromkeys(("video", "videourl", "inputvideo", "audio", "audiourl", "inputaudio", "outputaudio"), Kind.OTHER),
    **dict.fromkeys(("file", "inputfile", "imagefile", "filedata", "inlinedata", "document"), Kind.OTHER),
    **dict.fromkeys(("redactedthinking", "stepstart", "cachepoint"), Kind.OTHER),
}
#: For each kind, the fields that may hold its value, in order of preference.
_VALUES = {
    Kind.TEXT: ("text", "value", "content", "refusal"),
    Kind.REASONING: ("reasoningcontent", "reasoning", "thinking", "text", "value", "content", "summary"),
    Kind.IMAGE: ("image", "imageurl", "path", "url", "source", "value"),
    Kind.TOOL_RESULT: ("content", "output", "result", "response", "value", "text"),
}


def read_part(part: Any, *, untyped: bool = False) -> MessagePart | None:
    """Return what a part is and holds, or None if it is no part of a known type.

    Gemini, Bedrock and Qwen state no `type`, and name the part's field for it. Any mapping of data might have such a
    field, so they are recognized only with `untyped`, where a part is expected.
    """
    if not isinstance(part, dict):
        return None
    fields = {_normal(key): value for key, value in part.items() if value is not None}
    if "type" not in fields:
        return _read_untyped(fields) if untyped else None
    stated = _normal(fields.pop("type"))
    kind = _TYPES.get(stated)
    if kind is Kind.TEXT and fields and not fields.keys() & _VALUES[kind]:
        return None
    source = fields.get("source")
    if stated == "document" and isinstance(source, dict) and source.get("type") == "text":
        return MessagePart(Kind.TEXT, source.get("data"))
    return _part(kind, fields) if kind else None


def _read_untyped(fields: dict[str, Any]) -> MessagePart | None:
    """Recognize a part that has no `type` by the names of its fields."""
    if "text" in fields or (fields.keys() == {"value"} and isinstance(fields["value"], str)):
        return _part(Kind.REASONING if fields.get("thought") is True else Kind.TEXT, fields)
    name = next((key for key in fields if key in _TYPES), None)
    if name is None:
        return None
    if not isinstance(fields[name], dict):
        return MessagePart(_TYPES[name], fields[name])
    inner = {_normal(key): value for key, value in fields[name].items()}
    if name == "inlinedata" and str(inner.get("mimetype")).startswith("image/"):
        return MessagePart(Kind.IMAGE, {"data": inner.get("data")})
    if "reasoningtext" in inner:
        inner["text"] = inner["reasoningtext"]
    return _part(_TYPES[name], inner)


def _part(kind: Kind, fields: dict[str, Any]) -> MessagePart:
    """Build a part of a known kind from the fields that hold its value."""
    if kind is Kind.TOOL_CALL:
        call = {
            "id": _first(fields, ("id", "toolcallid", "tooluseid", "callid")),
            "name": _first(fields, ("name", "toolname")),
            "arguments": _first(fields, ("input", "arguments", "args", "parameters")),
        }
        return MessagePart(kind, _first(fields, ("value", "function", "toolcall", "toolcalls")) or call)
    value = _first(fields, _VALUES.get(kind, ()))
    if kind is Kind.TEXT and isinstance(value, dict) and "value" in value:  # The text lies beside its annotations.
        value = value["value"]
    return MessagePart(kind, value)


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the value of the first of these fields that is not empty, or None."""
    return next((fields[key] for key in keys if fields.get(key) not in (None, "", [])), None)


def _normal(name: Any) -> str:
    """Return a name without what differs between tool_call, tool-call and toolCall."""
    return re.sub(r"[\s_-]", "", str(name)).lower()
