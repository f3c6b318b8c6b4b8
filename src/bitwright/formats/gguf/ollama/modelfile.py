"""Make the Modelfile, from which Ollama creates a model.

Before 0.30, Ollama does not run Jinja. So the chat template is rendered with a mark for each message, and the text
between the marks goes into a Go template. There it stands only in quoted strings, so none of it can become a directive.

Later releases run the file's own Jinja in place of that template, if only the Jinja has tools or thinking. So the Go
template never has either, and nothing else in the Modelfile may change the Jinja's prompts.
"""

import calendar
import re
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from typing import NamedTuple

from bitwright.formats.gguf.ollama.harmony import END_OF_MESSAGE, harmony_template
from bitwright.formats.gguf.ollama.releases import SERVER_RELEASE
from bitwright.formats.gguf.tokenizer.special import STOP_KEYS, Vocabulary
from bitwright.formats.labels import Labels
from bitwright.text.template import PROMPT_DATE, prompts_of

MODELFILE = "Modelfile"
#: This ends the name of a second Modelfile with the towers, where they would stop the first in some releases.
WITH_TOWERS = ".vision"
#: Ollama takes names of up to so many characters.
_LONGEST_NAME = 80

#: These marks stand for the system message, and for questions and answers in turn. Digits survive a template's filters.
_SYSTEM = "8041703"
_TURNS = [f"80417{index}3" for index in range(1, 6)]
_DATE_FORMAT = re.compile(r"""strftime_now\(\s*["']([^"']*%[^"']*)["']""")
#: Where each of strftime's directives is in Ollama's `currentDate`, which is YYYY-MM-DD.
_DATE_PARTS = {"%Y": (0, 4), "%y": (2, 4), "%m": (5, 7), "%d": (8, 10)}
_MONTHS = {"%B": calendar.month_name, "%b": calendar.month_abbr}
_ELSEWHERE = "llama.cpp and LM Studio use the file's own template."
#: `_go_template` replaces the words in capitals, most of them by the fields of `Pieces`.
_TEMPLATE = """\
{{- $last := "" }}
{{- if OPENS_WITH_SYSTEM }}BEFORE_SYSTEM{{ .System }}AFTER_SYSTEM
{{- else }}START
{{- end }}
{{- range $i, $message := .Messages }}
{{- if eq .Role "assistant" }}BEFORE_ANSWER{{ .Content }}{{ $last = "answer" }}
{{- else if ne .Role "system" }}
{{- if eq $last "answer" }}AFTER_ANSWER{{ else if $last }}{{ "\\n\\n" }}{{ end }}
LATE_SYSTEM{{- .Content }}{{ $last = "question" }}
{{- end }}
{{- end }}
{{- if ne $last "answer" }}END{{ end }}"""
_LATE_SYSTEM = "{{- if and $.System (eq (len (slice $.Messages $i)) 1) }}{{ $.System }}AFTER_SYSTEM{{ end }}\n"


class Pieces(NamedTuple):
    """A chat template puts these texts between the messages."""

    #: Before the first question, without a system message.
    start: str
    before_answer: str
    after_answer: str
    #: After the last question.
    end: str
    before_system: str
    after_system: str
    #: Whether the system message goes just before the last question, as Mistral's older templates have it.
    late_system: bool = False

    def prompt(self, turns: Sequence[str], system: bool) -> str:
        """Return the prompt for questions and answers in turn, ending in a question, with a system mark or without."""
        text = self.start
        if system and not self.late_system:
            text = self.before_system + _SYSTEM + self.after_system
        for question, answer in zip(turns[::2], turns[1::2], strict=False):
            text += question + self.before_answer + answer + self.after_answer
        if system and self.late_system:
            text += _SYSTEM + self.after_system
        return text + turns[-1] + self.end

    @property
    def default_system(self) -> str:
        """The template supplies this system message where a conversation has none. It may be empty."""
        if self.late_system or not self.start.startswith(self.before_system):
            return ""
        if not self.start.endswith(self.after_system):
            return ""
        return self.start[len(self.before_system) : len(self.start) - len(self.after_system)]


class Loading(NamedTuple):
    """This says which files Ollama loads, and with which context and cache."""

    architecture: str = ""
    #: The model's file or its parts. By default, the one file that the labels name.
    files: Sequence[str] = ()
    #: The file of the towers.
    projector: str | None = None
    #: The context, unless Ollama's own choice will do, and the bits of each value in its cache.
    context: int | None = None
    cache_bits: int = 16
    #: Whether the model is an embedder, which needs no template and no sampling.
    embeds: bool = False


def modelfile(
    vocabulary: Vocabulary,
    labels: Labels,
    stops: Sequence[str],
    sampling: Mapping[str, float],
    loading: Loading = Loading(),  # noqa: B008 - it is immutable
) -> tuple[str, list[str]]:
    """Return a Modelfile's text, and the notices about it. `sampling` has Ollama's names for its parameters."""
    chat_lines, notices = ([], []) if loading.embeds else _chat_lines(vocabulary, stops, sampling, loading)
    lines = [*_loading_lines(labels, loading), *chat_lines]
    licence = labels.terms.get("license_name") or labels.terms.get("license")
    if isinstance(licence, str):
        lines.append(f'LICENSE "{licence}"')
    return "\n".join(lines) + "\n", notices


def _chat_lines(
    vocabulary: Vocabulary, stops: Sequence[str], sampling: Mapping[str, float], loading: Loading
) -> tuple[list[str], list[str]]:
    """Return the lines of the template, the stops and the sampling, and the notices about them."""
    lines = []
    notices: list[str] = []
    stop_strings = dict.fromkeys((*map(vocabulary.token, STOP_KEYS), *stops))
    if not vocabulary.template:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif pieces := _pieces(vocabulary, notices):
        dates = _dates(vocabulary.template)
        harmony = _harmony(pieces, dates) if loading.architecture == "gpt-oss" else None
        template = harmony or _go_template(pieces, dates)
        lines.append(f'TEMPLATE """{template}"""')
        system = pieces.default_system
        abilities = _abilities(vocabulary.template)
        # Ollama passes SYSTEM to the Jinja as a message, which would replace the Jinja's own prompt for tools.
        if _is_plain(system) and (harmony or not abilities) and not any(today in system for today in dates):
            lines.append(f'SYSTEM """{system}"""')
        if str(PROMPT_DATE.year) in template:
            notices.append(f"The Modelfile's template cannot tell the date as the source's does. {_ELSEWHERE}")
        if harmony:
            stop_strings.pop(END_OF_MESSAGE, None)
        elif abilities:
            notices.append(_abilities_notice(abilities, loading.architecture, template))

    lines += [f'PARAMETER stop "{stop}"' for stop in stop_strings if _is_plain(stop) and not set(stop) & set('"\n')]
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.items()]
    return lines, notices


def model_name(stem: str) -> str:
    """Return a name that Ollama takes for a model, made from that of its folder or its file."""
    return "-".join(re.findall(r"[a-z0-9][\w.]*", stem.lower(), re.ASCII))[:_LONGEST_NAME] or "my-model"


def _abilities(jinja: str) -> list[str]:
    """List what Ollama finds in a chat template beyond plain chat. It searches the text just so."""
    has_tools = "tools" in jinja or "tool_call" in jinja
    thinks = "</think>" in jinja and ("<think>" in jinja or "content.split(" in jinja)
    return ["tools"] * has_tools + ["thinking"] * thinks


def _abilities_notice(abilities: Sequence[str], architecture: str, go_template: str) -> str:
    listed = " and ".join(abilities)
    # Later releases prefer the file's Jinja, unless they take the Go template for Harmony.
    if architecture == "gpt-oss" and END_OF_MESSAGE in go_template:
        return f"The Modelfile's template is for plain chat, so Ollama offers no {listed}. {_ELSEWHERE}"
    return (
        f"For {listed}, use Ollama {SERVER_RELEASE} or later, which runs the file's own template. Earlier releases "
        f"offer only plain chat. {_ELSEWHERE}"
    )


def _loading_lines(labels: Labels, loading: Loading) -> list[str]:
    lines = [f"FROM ./{file}" for file in loading.files or [f"{labels.stem}.gguf"]]
    if loading.projector:
        lines.append(f"FROM ./{loading.projector}")
    if loading.cache_bits < 16:
        lines.append("# This context fits in the memory that it was planned for only if the server is started as:")
        lines.append(f"# OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q{loading.cache_bits}_0 ollama serve")
    if loading.context:
        lines.append(f"PARAMETER num_ctx {loading.context}")
    return lines


def _render_marked_chats(vocabulary: Vocabulary) -> dict[tuple[bool, int], str]:
    """Return the chat template's prompts for marks, by whether there is a system message and the number of turns."""
    turns = [("assistant" if index % 2 else "user", mark) for index, mark in enumerate(_TURNS)]
    chats = {}
    for system in (False, True):
        opening = [("system", _SYSTEM)] if system else []
        for count in (1, 3, 5):
            chats[system, count] = opening + turns[:count]
    bos = vocabulary.token("bos")
    prompts = prompts_of(vocabulary.template, bos, vocabulary.token("eos"), list(chats.values()))
    if vocabulary.adds_bos:  # Ollama then adds the token itself.
        prompts = [prompt.removeprefix(bos) for prompt in prompts]
    return dict(zip(chats, prompts, strict=True))


def _pieces(vocabulary: Vocabulary, notices: list[str]) -> Pieces | None:
    """Return the texts that the chat template puts between messages, and add a notice where they fall short of it."""
    prompts = _render_marked_chats(vocabulary)
    plain = re.fullmatch("(.*)".join(["", *_TURNS[:3], ""]), prompts[False, 3], re.DOTALL)
    if not plain:
        notices.append(
            "The chat template does not take a plain conversation, so the Modelfile has no TEMPLATE, and Ollama will "
            f"guess one. {_ELSEWHERE}"
        )
        return None
    start, before_answer, after_answer, end = plain.groups()
    pieces = Pieces(start, before_answer, after_answer, end, before_system=start, after_system="\n\n")
    cases = list(prompts)
    if early := re.match(f"(.*){_SYSTEM}(.*){_TURNS[0]}", prompts[True, 3], re.DOTALL):
        pieces = pieces._replace(before_system=early[1], after_system=early[2])
    elif late := re.search(f"{_SYSTEM}(.*){_TURNS[2]}", prompts[True, 3], re.DOTALL):
        pieces = pieces._replace(after_system=late[1], late_system=True)
    else:
        notices.append("The chat template takes no system message. The Modelfile puts one before the first question.")
        cases = [(system, count) for system, count in cases if not system]
    if any(pieces.prompt(_TURNS[:count], system) != prompts[system, count] for system, count in cases):
        notices.append(f"The Modelfile's template differs from the source's in some conversations. {_ELSEWHERE}")
    return pieces


def _harmony(pieces: Pieces, dates: Mapping[str, str]) -> str | None:
    turns = _TURNS[:3]
    return harmony_template(pieces.prompt(turns, system=True), (_SYSTEM, *turns), partial(_actions, dates=dates))


def _go_template(pieces: Pieces, dates: Mapping[str, str]) -> str:
    """Return the Go template for plain chat that puts these pieces between the messages."""
    fills = {name.upper(): _actions(text, dates) for name, text in pieces._asdict().items() if isinstance(text, str)}
    frame = _TEMPLATE.replace("LATE_SYSTEM", _LATE_SYSTEM if pieces.late_system else "")
    frame = frame.replace("OPENS_WITH_SYSTEM", "false" if pieces.late_system else ".System")
    return re.sub("|".join(fills), lambda name: fills[name[0]], frame)


def _actions(text: str, dates: Mapping[str, str]) -> str:
    """Return the Go actions that print a text, with the current date wherever the text has one of `dates`."""
    longest_first = sorted(dates, key=len, reverse=True)
    any_date = "|".join(map(re.escape, longest_first))
    parts = re.split(f"({any_date})", text)
    return "".join(dates.get(part) or _quoted(part) for part in parts if part)


def _quoted(text: str) -> str:
    """Return a Go action that prints a text, with quotes, backslashes and all but printable ASCII escaped.

    Ollama drops what is not printable from a Modelfile, and three quotes would end the template.
    """

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        if match[0] == "\n":
            return "\\n"
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return '{{ "' + re.sub(r'[^ -~]|["\\]', escape, text) + '" }}'


def _dates(template: str) -> dict[str, str]:
    """Map each way in which the template may print `PROMPT_DATE` to the Go actions that print the current date so."""
    dates = {str(PROMPT_DATE): "{{ currentDate }}", str(PROMPT_DATE - timedelta(1)): "{{ yesterdayDate }}"}
    for layout in _DATE_FORMAT.findall(template):
        parts = re.findall("%.|[^%]+", layout)
        directives = {part for part in parts if part[0] == "%"}
        if "%Y" in directives and directives <= {*_DATE_PARTS, *_MONTHS}:
            dates.setdefault(date.strftime(PROMPT_DATE, layout), "".join(map(_date_part, parts)))
    return dates


def _date_part(part: str) -> str:
    """Return the Go actions for one directive of strftime, or for the text between two."""
    if part in _MONTHS:
        names = _MONTHS[part]
        branches = (f'if eq (slice currentDate 5 7) "{month:02}" }}}}{_quoted(names[month])}' for month in range(1, 13))
        return "{{ " + "{{ else ".join(branches) + "{{ end }}"
    if part in _DATE_PARTS:
        start, stop = _DATE_PARTS[part]
        return f"{{{{ slice currentDate {start} {stop} }}}}"
    return _quoted(part)


def _is_plain(text: str) -> bool:
    """Tell whether a text is not empty, and stays as it is between a Modelfile's quotes."""
    return bool(text) and text.replace("\n", "").isprintable() and not re.search(r'"""|\A"|"\Z', text)
