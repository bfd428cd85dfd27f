"""A chat template cannot reach the system, run for ever or fill the memory."""

import jinja2.sandbox
import pytest
from support import templates
from support.damage import guarded

from headrace import RequestError
from headrace.text import template_budget
from headrace.text.chat_template import render

HI = [{"role": "user", "content": "Hi"}]
BIG = "{% set s = 'a' * 1000000 %}{% set ns = namespace(s=s, t=[1], u=(1,)) %}"
FOREVER = "{% for i in range(100000) %}{% for j in range(100000) %}BODY{% endfor %}{% endfor %}"

ESCAPES = [
    "{{ messages.__class__.__mro__[1] }}",
    "{{ messages['__class__']['__base__'] }}",
    "{{ (messages | attr('__class__')).mro() }}",
    "{{ messages | map(attribute='__class__.__name__') | join }}",
    "{{ '{0.__class__.__name__}'.format(messages) }}",
    "{{ ('{0.__class__.__name__}' | attr('format'))(messages) }}",
    "{{ cycler.__init__.__globals__.os }}",
    "{{ raise_exception.__globals__.json }}",
    "{{ strftime_now.__builtins__.open }}",
    "{{ self._TemplateReference__context.environment }}",
    "{{ messages.append(1) }}",
    "{{ dict.clear(messages[0]) }}",
    "{% set m = messages[0] %}{% set m.role %}system{% endset %}",
    "{% include 'PATH' %}",
    "{% import 'PATH' as other %}",
    "{% from 'PATH' import other %}",
    "{% extends 'PATH' %}",
]
EXCESSES = [
    *(FOREVER.replace("BODY", body) for body in ("", "text", "{{ s }}", "{% set t = s | upper %}")),
    *(FOREVER.replace("BODY", f"{{% set {step} %}}") for step in ("ns.s = ns.s ~ ns.s", "ns.s = ns.s + ns.s")),
    *(FOREVER.replace("BODY", f"{{% set {step} %}}") for step in ("ns.t = [ns.t, ns.t]", "ns.u = (ns.u,)")),
    FOREVER.replace("BODY", "{% set ns.s %}{{ ns.s }}{{ ns.s }}{% endset %}"),
    FOREVER.replace("BODY", "{% set ns.t = ns.t | select %}"),
    "{% for i in s %}{% for j in s if false %}{% endfor %}{% endfor %}",
    "{% for i in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 50 else '' }}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    "{% filter center(10000000000) %}a{% endfilter %}",
    *(
        f"{{{{ {expression} }}}}"
        for expression in (
            *("'a' * 10000000000", "10000000000 * [1]", "[s] * 100000", "9 ** (9 ** 9)", "s" + " ~ s" * 5000),
            *("'a'.ljust(10000000000)", "('a' | safe).center(10000000000)", "'a' | center(width=10000000000)"),
            *("s.replace('a', s)", "s | replace('', s)", "s.join(s)", "s | join(s)", "s.strip('b' * 999999 ~ 'a')"),
            *("'%10000000000d' % 1", "'%*d' % (10000000000, 1)", "'%(a).2000000000f' | format(a=1)"),
            *("'{:10000000000}'.format(1)", "'{:{}}'.format(1, 10000000000)", "('{0.s}' * 100000).format(ns)"),
            *("([ns] * 10000) | join(attribute='s')", "s | map('center', 1000000) | list", "(s ~ s) | list"),
            *("('\n' * 100000) | indent(s)", "[1] | tojson(indent=10000000000)", "[1] | batch(10000000000, 0) | list"),
            *("range(99999) | map('default') | slice(10000000000) | list", "1 | round(1000000000, 'ceil')"),
            "s | sort",
            *("s | round(6, 'ceil')", "([0] * 9999) | tojson(separators=(s, s))", "strftime_now('%999Y' * 500000)"),
        )
    ),
]
WITHHELD = ["lipsum(1000000000)", "s | wordwrap(1, wrapstring=s)", "'\t'.expandtabs(2000000000)"]
WITHHELD += ["s.translate({97: s})", "(1).to_bytes(10000000000, 'big')", "'%10000000000d' is odd", "range(10 ** 9)"]


@pytest.mark.parametrize("template", ESCAPES)
def test_it_cannot_reach_the_system_or_change_its_input(template, tmp_path):
    (tmp_path / "other").write_text("{% macro other() %}{% endmacro %}")
    with pytest.raises(RequestError, match=r"unsafe|no loader|non-namespace"):
        render(template.replace("PATH", str(tmp_path / "other")), HI, {})


@pytest.mark.parametrize("template", EXCESSES, ids=lambda template: template[-70:])
def test_it_is_stopped_before_it_takes_much(template, monkeypatch):
    monkeypatch.setattr(template_budget, "_SECONDS", (0.1, 0))
    with guarded(), pytest.raises(RequestError, match="so it was stopped"):
        render(BIG + template, HI, {})


@pytest.mark.parametrize("expression", WITHHELD)
def test_what_cannot_be_bounded_is_not_offered(expression):
    with guarded(), pytest.raises(RequestError, match=r"undefined|No filter|unsafe|bad operand|Range too big"):
        render(f"{BIG}{{{{ {expression} }}}}", HI, {})


@pytest.mark.parametrize(
    "template",
    ["a" * 100_001, "{{ " + "(" * 9999, "{{ " + "9" * 9999 + " }}", "{% if a %}" * 150 + "{% endif %}" * 150],
)
def test_an_absurd_source_is_refused(template):
    with pytest.raises(RequestError, match=r"100001 characters|not valid Jinja"):
        render(template, HI, {})


@pytest.mark.parametrize(
    "template",
    [
        "{{ '<{}|{n:>4}>'.format(messages[0].role, n=1) }} {{ '%s: %03d%%' % ('a', 7) }} {{ '%.2f' | format(0.5) }}",
        "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join(', ') | replace('H', 'h') }}",
        "{% set ns = namespace(a=[]) %}{% set ns.b | upper %}b{% endset %}{% set ns.a = ns.a + [2 ** 70] %}{{ ns.a }}"
        "{{ ns.b }}{% for k, v in messages[0].items() if v is string %}{{ loop.length }}{{ k ~ v }}{% endfor %}",
        "{% macro f(a, b=2) %}{{ a * b }}{{ caller() }}{% endmacro %}{% call f('x') %}{{ 3 is odd }}{% endcall %}",
        "{{ 'a\nb' | indent(2, true) }}{{ ' a '.strip() }}{{ '-'.join(['a', 'b'] | reverse) }}{{ [1, 2] | sum }}"
        "{{ 1.26 | round(1) }}{{ '<' | safe + '<' }}{{ {'b': (1,), 'a': 2} | dictsort }}"
        "{% filter trim %} a{% endfilter %}",
    ],
)
def test_usual_templates_render_as_in_plain_jinja(template):
    plain = jinja2.sandbox.ImmutableSandboxedEnvironment().from_string(template)
    assert render(template, HI, {}) == plain.render(messages=HI)


def test_the_budget_grows_with_the_conversation():
    messages = [{"role": "user", "content": "é🦊" * 2000 + str(index)} for index in range(5000)]
    expected = "".join(f"<|im_start|>user\n{message['content']}<|im_end|>\n" for message in messages)
    assert render(templates.JSON_CALLS, messages, {}) == expected
    assert render("{{ messages | tojson(indent=2) | length > 20000000 }}", messages, {}) == "True"
