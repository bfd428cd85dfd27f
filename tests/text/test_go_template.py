"""Ollama's templates, as Jinja."""

import pytest

from headrace import RequestError
from headrace.text.chat_template import render
from headrace.text.go_template import to_jinja

CALL = {"type": "function", "function": {"name": "w", "arguments": {"n": 2, "city": "Oslo é"}}}
TURNS = [("system", "S"), ("user", "a"), ("user", "b"), ("assistant", "c"), ("user", "{{ d }}")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
MESSAGES[3]["tool_calls"] = [CALL]
EACH = "{{{{ range $i, $m := .Messages }}}}{}{{{{ end }}}}".format


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "{{ .System }}|" + EACH("{{ $i }}{{ .Role }}={{ $m.Content }};"),
            "S|0system=S;1user=a\n\nb;2assistant=c;3user={{ d }};",
        ),
        (EACH('{{ if eq .Role "x" "user" }}U{{ else if not .ToolCalls }}S{{ else }}A{{ end }}'), "SUAU"),
        (EACH(" \n{{- /* }} */ -}}\n {{- if eq (len (slice $.Messages $i)) 1 -}} last {{- end }}"), "last"),
        ("{{ $at := -1 }}" + EACH('{{ if ne .Role "user" }}{{ continue }}{{ end }}{{ $at = $i }}') + "{{ $at }}", "3"),
        ("{{ $x := 1 }}" + EACH("{{ $x := 2 }}{{ break }}") + "{{ $x }}", "1"),
        (
            EACH("{{ range .ToolCalls }}{{ .Function.Name }}{{ .Function.Arguments }}{{ end }}"),
            'w{"n":2,"city":"Oslo é"}',
        ),
        (
            EACH("{{ range .ToolCalls }}{{ range $k, $v := .Function.Arguments }}{{ $k }}={{ $v }} {{ end }}{{ end }}"),
            "city=Oslo é n=2 ",
        ),
        ('{{ with (index .Messages 1).Role }}{{ . | printf "[%s}}\\n" }}{{ end }}', "[user}}\n"),
        ("{{ with .Tools }}T{{ else }}{{ len .Messages }}{{ end }}{{ range .Tools }}{{ else }}none{{ end }}", "4none"),
        (
            '{{ if and .IsThinkSet (not .Think) }}fast{{ end }}{{ if .Messages }}{% raw %}\\ "{#{{ end }}\n',
            'fast{% raw %}\\ "{#\n',
        ),
        ("{{ with .System }}<{{ . }}>{{ end }}Q{{ .Prompt }}A{{ .Response }}.", "<S>Qa\n\nbAc.Q{{ d }}A"),
        ("Q{{ .Prompt }}{{ if .Prompt }}A{{ .Response }}.{{ end }}!", "Qa\n\nbAc.!Q{{ d }}A"),
        ("{{ .Prompt }}", "a\n\nbc{{ d }}"),
    ],
)
def test_rendering(source, expected):
    assert render(to_jinja(source), MESSAGES, {"tools": None, "enable_thinking": False}) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ .Prompt",
        "{{ end }}",
        "{{ if .System }}",
        "{{ }}",
        "{{ (len }}",
        "{{ .System) }}",
        "{{ $x }}",
        '{{ define "a" }}',
        "{{ " + "(" * 5000 + " }}",
        "{{ 1e3 }}",
        "{{ if }}{{ end }}",
        '{{ "\\q" }}',
    ],
    ids=range(12),
)
def test_a_malformed_template(source):
    with pytest.raises(ValueError, match=r"\w"):
        to_jinja(source)


def test_an_unknown_function_fails_only_where_it_is_called():
    template = to_jinja("{{ range .Tools }}{{ toTypeScriptType . }}{{ end }}{{ len .Messages }}")
    assert render(template, MESSAGES, {"tools": None}) == "4"
    with pytest.raises(RequestError, match="toTypeScriptType"):
        render(template, MESSAGES, {"tools": [CALL]})
