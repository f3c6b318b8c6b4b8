"""Find the text of one record, in the layouts that fine-tuning libraries use. See docs/calibration.md."""

import ast
import json
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from bitwright.calibrate.parts import Kind, MessagePart, read_part
from bitwright.text.chat import REASONING_KEYS, Conversation, Message

# Each tuple lists the names that a kind of field may have, in order of preference.
_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "contents", "texts")
_TEXTS = ("text", "content")
_LONE_TEXTS = ("segments", "document", "article", "sentence", "caption", "code")
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
_CONTEXT = ("input", "context", "instruction", "question", "passage", "choices", "options")
_ANSWERS = (
    *("completion", "response", "output", "chosen", "preferred_output", "solution", "answer", "answers"),
    *("completions", "outputs", "target", "targets", "assistant", "summary"),
)
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output"))
_IMAGES = ("images", "image", "image_path", "image_url")
_ROLES = ("user", "assistant", "system", "developer", "tool")
_SYNONYMS = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function", "ipython"), "tool"),
}
#: A field of at least this many characters is more than a label.
_PROSE = 40

#: Any one of these fields is enough to give a record text.
TEXT_FIELDS = frozenset((*_CHATS, *_TEXTS, *_LONE_TEXTS, *_QUESTIONS, *_ANSWERS))
#: The fields of a record's query and of its passages, as data sets for retrieval and for pairs of sentences name them.
QUERY_FIELDS = ("query", "question", "anchor", "premise", "sentence1", "sentence_a", "text1", "text_1")
PASSAGE_FIELDS = (
    *("positive", "positives", "pos", "passage", "passages", "document", "documents", "docs", "context", "answer"),
    *("hypothesis", "sentence2", "sentence_b", "text2", "text_2", "negative", "negatives", "neg", "text"),
)

Fields = dict[str, Any]


class OddRecordError(Exception):
    """A record cannot be used. The message continues a sentence that starts with its place: "line 3 ..."."""


@dataclass
class Example:
    """An example is what one record holds: plain text or a conversation, and any images."""

    content: str | Conversation
    #: Each image is a file's name, a URL, encoded bytes or a picture.
    images: list[Any] = field(default_factory=list)
    #: The prose of the fields that the layout has no use for.
    unread: dict[str, list[str]] = field(default_factory=dict)


def is_turn(value: Any) -> bool:
    """Return whether a value is one message of a chat, which is a mapping that names its speaker."""
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(_fields(value))


def is_chat(value: Any) -> bool:
    """Return whether a value is a list of one or more messages."""
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def header_rank(names: list[str]) -> int:
    """Return how surely these names are a table's header, from 0 to 2. A lone word such as `summary` may be a title."""
    known = TEXT_FIELDS.intersection(names)
    if not known:
        return 2 if set(names).intersection(QUERY_FIELDS) and set(names).intersection(PASSAGE_FIELDS) else 0
    named_columns = sum(1 for name in names if name)
    if named_columns > 1 or known.intersection((*_TEXTS, *_CHATS)):
        return 2
    return 1


def read_record(record: Any) -> Example:
    """Return the example in a string, a chat or a mapping of fields, or raise `OddRecordError`."""
    if isinstance(record, str):
        return Example(record)
    if not (isinstance(record, dict) or is_chat(record)):
        raise OddRecordError("has no text")
    fields = _fields(record) if isinstance(record, dict) else {"messages": record}
    for key in ("request", "body", "input"):  # Logs and batches wrap the request.
        if isinstance(fields.get(key), dict) and TEXT_FIELDS & fields[key].keys():
            fields = _fields(fields.pop(key)) | fields
    images = _listed(_take(fields, _IMAGES))
    content = _content(fields, images)
    if content is None:
        if any(str(key).strip().lower() in TEXT_FIELDS and not value for key, value in dict(record).items()):
            return Example("")
        raise OddRecordError(f"has no text in its fields ({', '.join(list(fields)[:8])})")
    images = [_image(image) for image in images if image]
    if images:
        content = content if isinstance(content, Conversation) else Conversation(_exchange("", content))
        for message in content.messages:
            message["content"] = message["content"].replace("<image>", "")
    unread = {key: list(_prose(value)) for key, value in fields.items()}
    return Example(content, images, {key: prose for key, prose in unread.items() if prose})


def _content(fields: Fields, images: list[Any]) -> str | Conversation | None:
    """Return a record's content: a chat, else a text, else a question with its answer, else any lone text.

    Like the functions below, this removes the fields that it uses from `fields`, and appends the images that messages
    name to `images`.
    """
    chat_key = next((key for key in _CHATS if isinstance(_decoded(fields.get(key)), list)), None)
    messages = _messages(_decoded(fields.pop(chat_key)), images) if chat_key else []
    if not messages:
        text_keys = [key for key in _TEXTS if isinstance(fields.get(key), str | list)]
        text = _text(_take(fields, text_keys))
        if text:
            return text
        messages = _asked_and_answered(fields, images)
    elif messages[-1]["role"] != "assistant":
        messages += _answer(_take(fields, (*_ANSWERS, "choices")), images)
    if not messages:
        written_out = [key for key in _CHATS if isinstance(fields.get(key), str) and not fields[key].startswith("[{")]
        return _text(_take(fields, (*_LONE_TEXTS, *written_out, *_ANSWERS))) or None
    return _conversation(messages, fields, images)


def _conversation(messages: list[Message], fields: Fields, images: list[Any]) -> Conversation:
    """Complete a record's messages with the history, the system prompt and the tools in its other fields."""
    history = _decoded(fields.get("history"))
    if isinstance(history, list):
        messages = _messages(history, images) + messages
        del fields["history"]
    if messages[0]["role"] != "system":
        system = _text(_take(fields, _SYSTEM))
        if system:
            messages.insert(0, {"role": "system", "content": system})
    tools = _listed(_decoded(_take(fields, ("tools", "functions"))))
    functions = [_function(_decoded(tool), "tool") for tool in tools]
    return Conversation(messages, [{"type": "function", "function": function} for function in functions])


def _asked_and_answered(fields: Fields, images: list[Any]) -> list[Message]:
    """Return the messages of a record whose question and answer are separate fields. Either may be absent."""
    question_keys = [key for key in _QUESTIONS if key in fields]
    answer_keys = [key for key in _ANSWERS if key in fields]
    pair = _best_pair(fields, question_keys, answer_keys)
    if pair:
        question_key, answer_key = pair
        asked = _decoded(fields.pop(question_key), chat=True)
        answered = _answer(fields.pop(answer_key), images)
    else:
        asked = _decoded(_take(fields, question_keys), chat=True)
        answered = []
    if not answered:
        chat_key = next((key for key in answer_keys if is_chat(_decoded(fields[key]))), None)
        if chat_key:
            answered = _answer(fields.pop(chat_key), images)
    if answered:
        if answered[0]["role"] in ("system", "user"):  # A preferred answer often repeats its prompt.
            return answered
        reasoning = _text(_take(fields, (*REASONING_KEYS, "solution", "rationale")))
        if reasoning:
            answered[-1] = dict.fromkeys(REASONING_KEYS, reasoning) | answered[-1]
    return _question(asked, fields, images) + answered


def _best_pair(fields: Fields, question_keys: list[str], answer_keys: list[str]) -> tuple[str, str] | None:
    """Return the first fields of a question and an answer that are not both empty. The usual pairs come first."""
    usual = [pair for pair in _PAIRS if fields.keys() >= set(pair)]
    for question_key, answer_key in [*usual, *product(question_keys, answer_keys)]:
        if fields[question_key] or fields[answer_key]:
            return question_key, answer_key
    return None


def _question(asked: Any, fields: Fields, images: list[Any]) -> list[Message]:
    """Return the messages of a question. One that is not a chat already is followed by the record's context."""
    if is_chat(asked):
        return _messages(asked, images)
    if asked is None:
        return []
    asked = _decoded_parts(asked)
    if _is_parts(asked):
        asked = _message({"role": "user", "content": asked}, images)["content"]
    lines = [_text(asked)]
    for key in _CONTEXT:
        if fields.get(key):
            lines.append(_text(fields.pop(key)))
    return [{"role": "user", "content": "\n".join(lines).strip()}]


def _answer(value: Any, images: list[Any]) -> list[Message]:
    """Return the messages of an answer that is given as text, as messages, or as an API's response."""
    value = _decoded(value, chat=True)
    for key in ("body", "choices", "message"):
        first = value[0] if isinstance(value, list) and value else value
        value = first[key] if isinstance(first, dict) and key in first else value
    if is_turn(value) or is_chat(value):
        return _messages(_listed(value), images)
    value = _decoded_parts(value)
    if _is_parts(value):
        return [_message({"role": "assistant", "content": value}, images)]
    return [] if value is None else [{"role": "assistant", "content": _text(value)}]


def _messages(turns: list[Any], images: list[Any]) -> list[Message]:
    """Return a chat's messages. Each turn is a message, a question with its answer, or the next speaker's text."""
    messages: list[Message] = []
    for turn in turns:
        decoded = _decoded(turn)
        if is_turn(decoded):
            messages.append(_message(_fields(decoded), images))
        elif isinstance(turn, str):
            messages.append({"role": _ROLES[len(messages) % 2], "content": turn})
        elif isinstance(turn, list) and len(turn) == 2:
            messages += _exchange(*map(_text, turn))
        else:
            exchange = _content(_fields(turn), images) if isinstance(turn, dict) else None
            if not isinstance(exchange, Conversation):
                raise OddRecordError("has a message without a role")
            messages += exchange.messages
    return messages


def _message(turn: Fields, images: list[Any]) -> Message:
    """Convert one turn to the form that chat templates take: a role, text, and any reasoning and tool calls."""
    written = str(_take(turn, ("role", "from")))
    role = unicodedata.normalize("NFKC", written).strip().lower()
    role = _SYNONYMS.get(role, role)
    if role not in _ROLES:
        raise OddRecordError(f"has a message with the role {written!r}, which is none of {', '.join(_ROLES)}")
    content = _take(turn, ("content", "value", "text", "parts", "message"))
    calls = _listed(_decoded(_take(turn, ("tool_calls", "function_call"))))
    texts = []
    reasoning = _text(_take(turn, REASONING_KEYS))
    for kind, value in _parts(content, role):
        if kind is Kind.IMAGE:
            images.append(value)
        elif kind is Kind.REASONING:
            reasoning += _text(value)
        elif kind is Kind.TOOL_CALL:
            calls += _listed(_decoded(value))
        elif kind is not Kind.OTHER:
            texts.append(_text(value))
    if content is None and not (calls or reasoning) and any(_prose(turn)):
        raise OddRecordError(f"has a message without content in its fields ({', '.join(turn)})")
    message = turn | {"role": role, "content": "".join(texts)}
    if reasoning:
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls:
        message["tool_calls"] = [_call(_decoded(call)) for call in calls]
    return message


def _parts(content: Any, role: str) -> Iterator[MessagePart]:
    """Yield the parts of a message's content.

    A mapping that is no part is data, which a model reads and writes as JSON. Only a tool gives lists of such data.
    """
    content = _decoded_parts(content)
    expects_part = _is_parts(content) or (isinstance(content, list) and role != "tool")
    for item in _listed(content):
        part = read_part(item, untyped=isinstance(content, list))
        if part and (expects_part or part.kind in (Kind.TEXT, Kind.TOOL_RESULT)):
            yield part
        elif expects_part and isinstance(item, dict) and not _text_field(item):
            fields = _fields(item)
            described = f"of the type {str(fields['type'])[:40]!r} " if "type" in fields else ""
            if fields:
                raise OddRecordError(f"has a part {described}without text in its fields ({', '.join(fields)[:80]})")
        else:
            yield MessagePart(Kind.TEXT, item)


def _decoded_parts(value: Any) -> Any:
    """Decode a string that holds typed parts as JSON, as a table's cell may. One of the parts must be text."""
    decoded = _decoded(value)
    if _is_parts(decoded) and any(_kind(item) is Kind.TEXT for item in decoded):
        return decoded
    return value


def _kind(item: Any) -> Kind | None:
    """Return the kind of a typed part, or None for any other value."""
    part = read_part(item)
    return part.kind if part else None


def _is_parts(value: Any) -> bool:
    """Return whether a value is a list of typed parts. A list of files alone may be data, such as a folder listing."""
    if not isinstance(value, list):
        return False
    kinds = [_kind(item) for item in value]
    return None not in kinds and any(kind is not Kind.OTHER for kind in kinds)


def _text_field(value: dict[Any, Any]) -> str | None:
    """Return the name of the field that holds a mapping's text, or None."""
    return next((key for key in (*_TEXTS, "parts") if key in value), None)


def _call(call: Any) -> dict[str, Any]:
    """Convert a tool call to the form that chat templates take, with its arguments decoded."""
    function = _function(call, "tool call")
    arguments = _decoded(function.get("arguments") or function.get("parameters") or {})
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(value: Any, what: str) -> dict[str, Any]:
    """Return the function of a tool or a tool call, which may wrap it. `what` is for the message."""
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise OddRecordError(f"has a {what} without a name")
    return function


def _image(image: Any) -> Any:
    """Unwrap an image that is given as a mapping into a data URL, bytes, a path or a URL."""
    if not isinstance(image, dict):
        return image
    return f"data:;base64,{image['data']}" if "data" in image else _take(dict(image), ("bytes", "path", "url"))


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _fields(record: dict[Any, Any]) -> Fields:
    """Return a record's fields under lower-case names, without those that are null."""
    return {str(key).strip().lower(): value for key, value in record.items() if value is not None}


def _take(fields: Fields, keys: Iterable[str]) -> Any:
    """Remove these keys up to the first that holds something, and return its value, or None."""
    for key in keys:
        value = fields.pop(key, None)
        if value not in (None, "", []):
            return value
    return None


def _listed(value: Any) -> list[Any]:
    """Return a new list of a field's values, of which there may be none, one or many."""
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]


def _decoded(value: Any, *, chat: bool = False) -> Any:
    """Decode a string that holds JSON, or a list as pandas prints it. With `chat`, decode only a chat."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            decoded = ast.literal_eval(value) if value.startswith("[{'") else json.loads(value)
            return decoded if not chat or is_chat(decoded) else value
    return value


def _text(value: Any) -> str:
    """Return the text in any value. Data that has no field of text is written as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    part = read_part(value)
    if part and part.kind in (Kind.TEXT, Kind.REASONING, Kind.TOOL_RESULT):
        return _text(part.value)
    if isinstance(value, list):
        if _is_parts(value):
            value = [item for item in value if _kind(item) not in (Kind.IMAGE, Kind.OTHER)]
        separator = "\n" if all(isinstance(item, str) for item in value) else ""
        return separator.join(map(_text, value))
    key = _text_field(value) if isinstance(value, dict) else None
    if key:
        return _text(value[key])
    return json.dumps(value, ensure_ascii=False, default=str)


def _prose(value: Any) -> Iterator[str]:
    """Yield the strings at any depth of a value that read as prose, and not as a label or an id."""
    if isinstance(value, str) and len(value) >= _PROSE and (" " in value or not value.isascii()):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _prose(item)
