"""A Modelfile, from which Ollama creates a model.

Before 0.30, Ollama does not run Jinja. So the chat template is rendered with a mark for each message, and the text
between the marks goes into a Go template. There it stands only in quoted strings, so none of it can become a directive.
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

# Digits survive a template's filters.
_SYSTEM, *_TURNS = (f"80417{index}3" for index in range(6))
_DATE_FORMAT = re.compile(r"""strftime_now\(\s*["']([^"']*%[^"']*)["']""")
_DATE_PARTS = {"%Y": (0, 4), "%y": (2, 4), "%m": (5, 7), "%d": (8, 10)}
_MONTHS = {"%B": calendar.month_name, "%b": calendar.month_abbr}
_ELSEWHERE = "llama.cpp and LM Studio use the file's own template."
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
    """What a template puts between the messages."""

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
        text = self.before_system + _SYSTEM + self.after_system if system and not self.late_system else self.start
        for question, answer in zip(turns[::2], turns[1::2], strict=False):
            text += question + self.before_answer + answer + self.after_answer
        return text + (_SYSTEM + self.after_system) * (system and self.late_system) + turns[-1] + self.end

    @property
    def default_system(self) -> str:
        before, after = self.before_system, self.after_system
        fits = not self.late_system and self.start.startswith(before) and self.start.endswith(after)
        return self.start[len(before) : len(self.start) - len(after)] if fits else ""


class Loading(NamedTuple):
    """What Ollama loads, and how."""

    architecture: str = ""
    #: The model's file or its parts. By default, the one file that the labels name.
    files: Sequence[str] = ()
    #: The file of the towers, and whether the release that the card names takes it. If not, its line is a comment.
    projector: str | None = None
    takes_projector: bool = True
    #: The context, unless Ollama's own choice will do, and the bits of each value in its cache.
    context: int | None = None
    cache_bits: int = 16


def modelfile(
    vocabulary: Vocabulary,
    labels: Labels,
    stops: Sequence[str],
    sampling: Mapping[str, float],
    loading: Loading = Loading(),  # noqa: B008 - it is immutable
) -> tuple[str, list[str]]:
    """Its text, and what the user should know about it. `sampling` has Ollama's names for its parameters."""
    lines, notices = _loading_lines(labels, loading), list[str]()
    ends = dict.fromkeys((*map(vocabulary.token, STOP_KEYS), *stops))
    if not vocabulary.template:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif pieces := _pieces(vocabulary, notices):
        dates, harmony = _dates(vocabulary.template), None
        if loading.architecture == "gpt-oss":
            marks = (_SYSTEM, *_TURNS[:3])
            harmony = harmony_template(pieces.prompt(_TURNS[:3], system=True), marks, partial(_actions, dates=dates))
        template = harmony or _template(pieces, dates)
        lines.append(f'TEMPLATE """{template}"""')
        if _is_plain(system := pieces.default_system) and not any(today in system for today in dates):
            lines.append(f'SYSTEM """{system}"""')
        if str(PROMPT_DATE.year) in template:
            notices.append(f"The Modelfile's template cannot tell the date as the source's does. {_ELSEWHERE}")
        if harmony:
            ends.pop(END_OF_MESSAGE, None)
        elif re.search(r"\btools\b", vocabulary.template):
            # Later releases prefer the file's Jinja, unless they take the Go template for Harmony.
            looks_like_harmony = loading.architecture == "gpt-oss" and END_OF_MESSAGE in template
            releases = "Ollama" if looks_like_harmony else f"Ollama before {SERVER_RELEASE}"
            notices.append(f"The Modelfile's template is for plain chat, so {releases} offers no tools. {_ELSEWHERE}")
    lines += [f'PARAMETER stop "{stop}"' for stop in ends if _is_plain(stop) and not set(stop) & set('"\n')]
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.items()]
    if isinstance(licence := labels.terms.get("license_name") or labels.terms.get("license"), str):
        lines.append(f'LICENSE "{licence}"')
    return "\n".join(lines) + "\n", notices


def _loading_lines(labels: Labels, loading: Loading) -> list[str]:
    lines = [f"FROM ./{file}" for file in loading.files or [f"{labels.stem}.gguf"]]
    if loading.projector and loading.takes_projector:
        lines.append(f"FROM ./{loading.projector}")
    elif loading.projector:
        lines.append("# The next line adds the towers. README.md says which releases of Ollama take it.")
        lines.append(f"# FROM ./{loading.projector}")
    if loading.cache_bits < 16:
        lines.append("# This context fits in the memory that it was planned for only if the server is started as:")
        lines.append(f"# OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q{loading.cache_bits}_0 ollama serve")
    if loading.context:
        lines.append(f"PARAMETER num_ctx {loading.context}")
    return lines


def _pieces(vocabulary: Vocabulary, notices: list[str]) -> Pieces | None:
    cases = [(system, count) for system in (False, True) for count in (1, 3, 5)]
    roles = [(("user", "assistant")[index % 2], mark) for index, mark in enumerate(_TURNS)]
    chats = [[("system", _SYSTEM)] * system + roles[:count] for system, count in cases]
    bos = vocabulary.token("bos")
    rendered = prompts_of(vocabulary.template, bos, vocabulary.token("eos"), chats)
    # Ollama adds the token that the file asks for.
    prompts = {case: text.removeprefix(bos * vocabulary.adds_bos) for case, text in zip(cases, rendered, strict=True)}
    plain = re.fullmatch("(.*)".join(["", *_TURNS[:3], ""]), prompts[False, 3], re.DOTALL)
    if not plain:
        notices.append(
            "The chat template does not take a plain conversation, so the Modelfile has no TEMPLATE, and Ollama will "
            f"guess one. {_ELSEWHERE}"
        )
        return None
    start, before_answer, after_answer, end = plain.groups()
    pieces = Pieces(start, before_answer, after_answer, end, start, "\n\n")
    if early := re.match(f"(.*){_SYSTEM}(.*){_TURNS[0]}", prompts[True, 3], re.DOTALL):
        pieces = pieces._replace(before_system=early[1], after_system=early[2])
    elif late := re.search(f"{_SYSTEM}(.*){_TURNS[2]}", prompts[True, 3], re.DOTALL):
        pieces = pieces._replace(after_system=late[1], late_system=True)
    else:
        notices.append("The chat template takes no system message. The Modelfile puts one before the first question.")
        cases = cases[:3]
    if any(pieces.prompt(_TURNS[:count], system) != prompts[system, count] for system, count in cases):
        notices.append(f"The Modelfile's template differs from the source's in some conversations. {_ELSEWHERE}")
    return pieces


def _template(pieces: Pieces, dates: Mapping[str, str]) -> str:
    fills = {name.upper(): _actions(text, dates) for name, text in pieces._asdict().items() if isinstance(text, str)}
    frame = _TEMPLATE.replace("LATE_SYSTEM", _LATE_SYSTEM * pieces.late_system)
    frame = frame.replace("OPENS_WITH_SYSTEM", "false" if pieces.late_system else ".System")
    return re.sub("|".join(fills), lambda name: fills[name[0]], frame)


def _actions(text: str, dates: Mapping[str, str]) -> str:
    parts = re.split(f"({'|'.join(map(re.escape, sorted(dates, key=len, reverse=True)))})", text)
    return "".join(dates.get(part) or _quoted(part) for part in parts if part)


def _quoted(text: str) -> str:
    """Ollama drops what is not printable from a Modelfile, and three quotes would end the template."""
    escaped = re.sub(r'[^ -~]|["\\]', lambda c: "\\n" if c[0] == "\n" else f"\\U{ord(c[0]):08x}", text)
    return '{{ "' + escaped.replace("\\U0000", "\\u") + '" }}'


def _dates(template: str) -> dict[str, str]:
    """Each way in which the template prints the date, with the Go that prints today's so."""
    dates = {str(PROMPT_DATE): "{{ currentDate }}", str(PROMPT_DATE - timedelta(1)): "{{ yesterdayDate }}"}
    for layout in _DATE_FORMAT.findall(template):
        parts = re.findall("%.|[^%]+", layout)
        if {"%Y"} <= {part for part in parts if part[0] == "%"} <= {*_DATE_PARTS, *_MONTHS}:
            dates.setdefault(date.strftime(PROMPT_DATE, layout), "".join(map(_date_part, parts)))
    return dates


def _date_part(part: str) -> str:
    if part in _MONTHS:
        names = (f'if eq (slice currentDate 5 7) "{n:02}" }}}}{_quoted(_MONTHS[part][n])}' for n in range(1, 13))
        return "{{ " + "{{ else ".join(names) + "{{ end }}"
    return "{{{{ slice currentDate {} {} }}}}".format(*_DATE_PARTS[part]) if part in _DATE_PARTS else _quoted(part)


def _is_plain(text: str) -> bool:
    """Whether it stays as it is between a Modelfile's quotes."""
    return bool(text) and text.replace("\n", "").isprintable() and not re.search(r'"""|\A"|"\Z', text)
