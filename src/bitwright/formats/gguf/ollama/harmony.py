"""Make a Go template for gpt-oss that passes tools to the model.

For other families, Ollama 0.30 and later run the file's own Jinja where that has tools. A gpt-oss template in the
Harmony format is always taken from the Modelfile, so it must print the tools, their calls and their results itself.
"""

import re
from collections.abc import Callable

#: This token ends a message, and the model goes on after it, as from its reasoning to its answer.
END_OF_MESSAGE = "<|end|>"

_USER = "<|start|>user<|message|>"
_DEVELOPER = "<|start|>developer<|message|>"
_ASSISTANT = "<|start|>assistant"
_EFFORT = re.compile(r"(?<=Reasoning: )(low|medium|high)")

#: This prints a parameter's JSON schema as a TypeScript type.
_TYPE = r"""
{{- define "type" }}
{{- $kind := toTypeScriptType . }}
{{- if and .Enum (eq $kind "string") }}
{{- range $i, $choice := .Enum }}{{ if $i }} | {{ end }}{{ json $choice }}{{ end }}
{{- else if and (eq $kind "any[]") (eq (printf "%T" .Items) "map[string]interface {}") }}
{{- $item := print (index .Items "type") }}
{{- if eq $item "string" "boolean" }}{{ $item }}{{ else if eq $item "number" "integer" }}number{{ else }}any{{ end }}[]
{{- else if and .Properties .Properties.Len }}{{ "{ " }}{{ $object := . }}
{{- range $name, $property := .Properties.ToMap }}{{ $mark := "?" }}
{{- range $object.Required }}{{ if eq . $name }}{{ $mark = "" }}{{ end }}{{ end }}
{{- $name }}{{ $mark }}: {{ template "type" $property }}{{ ", " }}
{{- end }}{{ "}" }}
{{- else if eq $kind "Record<string, any>" }}object
{{- else }}{{ $kind }}
{{- end }}
{{- end }}"""
#: This prints the tools as a TypeScript namespace.
_TOOLS = r"""
{{- "# Tools\n\n## functions\n\nnamespace functions {\n\n" }}
{{- range .Tools }}{{ $parameters := .Function.Parameters }}
{{- "// " }}{{ .Function.Description }}{{ "\ntype " }}{{ .Function.Name }}{{ " = " }}
{{- if $parameters.Properties }}{{ "(_: {\n" }}
{{- range $name, $property := $parameters.Properties }}{{ $mark := "?" }}
{{- range $parameters.Required }}{{ if eq . $name }}{{ $mark = "" }}{{ end }}{{ end }}
{{- if $property.Description }}// {{ $property.Description }}{{ "\n" }}{{ end }}
{{- $name }}{{ $mark }}: {{ template "type" $property }}{{ ",\n" }}
{{- end }}{{ "})" }}
{{- else }}()
{{- end }}{{ " => any;\n\n" }}
{{- end }}{{ "} // namespace functions" }}"""
#: This prints the conversation. `harmony_template` replaces the words in capitals.
_FRAME = r"""
{{- $answered := -1 }}{{ $called := "" }}{{ $open := false }}
{{- range $i, $message := .Messages }}
{{- if and (eq .Role "assistant") (not .ToolCalls) }}{{ $answered = $i }}{{ end }}
{{- end }}HEAD
{{- if .Tools }}{{ "\nCalls to these tools must go to the commentary channel: 'functions'." }}{{ end }}<|end|>
{{- if or .System .Tools }}<|start|>developer<|message|>
{{- if .System }}BEFORE_SYSTEM{{ .System }}{{ if .Tools }}{{ "\n\n" }}{{ else }}AFTER_SYSTEM{{ end }}{{ end }}
{{- if .Tools }}TOOLS{{ end }}<|end|>
{{- end }}
{{- range $i, $message := .Messages }}
{{- if eq .Role "user" }}<|start|>user<|message|>{{ .Content }}<|end|>
{{- else if eq .Role "tool" }}<|start|>functions.{{ or .ToolName $called }}
{{- " to=assistant" }}<|channel|>commentary<|message|>{{ json .Content }}<|end|>
{{- else if .ToolCalls }}
{{- if and (gt $i $answered) (or .Content .Thinking) }}<|start|>assistant<|channel|>analysis<|message|>
{{- or .Content .Thinking }}<|end|>
{{- end }}
{{- range .ToolCalls }}{{ $called = .Function.Name }}<|start|>assistant to=functions.{{ $called }}
{{- "<|channel|>commentary json<|message|>" }}{{ json .Function.Arguments }}<|call|>
{{- end }}
{{- else if eq .Role "assistant" }}{{ $open = eq (len (slice $.Messages $i)) 1 }}<|start|>assistant
{{- if and $open .Thinking (not .Content) }}<|channel|>analysis<|message|>{{ .Thinking }}
{{- else }}BEFORE_ANSWER{{ .Content }}
{{- end }}{{ if not $open }}<|end|>{{ end }}
{{- end }}
{{- end }}
{{- if not $open }}<|start|>assistant{{ end }}"""


def harmony_template(prompt: str, marks: tuple[str, ...], actions: Callable[[str], str]) -> str | None:
    """Return the Go template, or None unless the source's chat template writes Harmony.

    Args:
        prompt: What the source's template prints for a system message, a question, an answer and another question.
        marks: The texts of those four messages.
        actions: Turns the source's text into Go actions that print it.
    """
    system, question, answer, last_question = map(re.escape, marks)
    end, user, developer, assistant = map(re.escape, (END_OF_MESSAGE, _USER, _DEVELOPER, _ASSISTANT))
    conversation = (
        f"(.*){end}{developer}(.*){system}(.*){end}{user}{question}{end}"
        f"{assistant}(.*){answer}{end}{user}{last_question}{end}{assistant}"
    )
    found = re.fullmatch(conversation, prompt, re.DOTALL)
    if not found:
        return None
    head, before_system, after_system, before_answer = found.groups()
    printed_head = actions(head)
    if effort := _EFFORT.search(head):
        chosen = f'{{{{ or .ThinkLevel "{effort[0]}" }}}}'
        printed_head = actions(head[: effort.start()]) + chosen + actions(head[effort.end() :])
    fills = {
        "HEAD": printed_head,
        "BEFORE_SYSTEM": actions(before_system),
        "AFTER_SYSTEM": actions(after_system),
        "BEFORE_ANSWER": actions(before_answer),
        "TOOLS": _TOOLS,
    }
    return _TYPE.lstrip() + re.sub("|".join(fills), lambda name: fills[name[0]], _FRAME)
