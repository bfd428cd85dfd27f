"""Jinja's sandbox, which keeps a template from the system, extended to keep it within a budget.

Each value is weighed once it is made. Most operations can only multiply a size by a small number; those that can do
more are estimated before they run, or are not offered.
"""

import functools
import math
import re
import string
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FunctionType, GeneratorType
from typing import Any

import jinja2
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from headrace.text.template_budget import Budget, OverBudget

# Unset while a template is compiled, which stops Jinja from working out its constants without one.
_budget: ContextVar[Budget] = ContextVar("budget")

_WITHHELD_FILTERS = ("pprint", "striptags", "urlize", "wordwrap")
_WITHHELD_METHODS = frozenset(["encode", "expandtabs", "format_map", "fromkeys", "striptags", "to_bytes", "translate"])
_COMPARISONS_PER_BYTE = 1000  # of characters, that count as one byte


def _largest(*values: Any) -> int:
    return max((abs(value) for value in values if isinstance(value, int)), default=0)


def _weigh_all(*values: Any) -> float:
    return sum(map(_budget.get().weigh, values))


def _padded(subject: Any, *arguments: Any, **keywords: Any) -> int:
    return _largest(*arguments, *keywords.values())


def _searched(text: Any, chars: Any = None, *_: Any, sep: Any = None, **__: Any) -> float:
    return len(str(text)) * len(chars or sep or "") / _COMPARISONS_PER_BYTE


def _replaced(text: Any, old: Any, new: Any, count: Any = None) -> float:
    return str(text).count(str(old)) * len(str(new))


def _indented(text: Any, width: Any = 4, *_: Any, **__: Any) -> int:
    return (len(str(text).splitlines()) + 1) * (len(width) if isinstance(width, str) else _largest(width))


def _rounded(value: Any, precision: Any = 0, method: Any = None) -> float:
    """It multiplies by a power of ten, which would repeat a string."""
    return 10_000 * _largest(precision) if isinstance(value, int | float) else math.inf


def _interpolated(text: Any, *arguments: Any, **keywords: Any) -> float:
    """With `%`, where any field may have the widest width and the largest value."""
    widths = re.findall(r"[%)][-+ #0*]*(\d*)\.?(\d*)", str(text))
    starred = _largest(*arguments) if "*" in str(text) else 0
    widest = max((float(width) for pair in widths for width in pair if width), default=0)
    return str(text).count("%") * (widest + starred + _weigh_all(*arguments, *keywords.values()))


def _formatted(text: str, *arguments: Any, **keywords: Any) -> float:
    specs = [spec for _, _, spec, _ in string.Formatter().parse(text) if spec is not None]
    if any("{" in spec for spec in specs):
        raise OverBudget("nests the fields of a format")
    widths = sum(map(float, re.findall(r"\d+", " ".join(specs))))
    return widths + len(specs) * _weigh_all(*arguments, *keywords.values())


# By name, a function from an operation's arguments to the most bytes that it can add.
_METHOD_ESTIMATES: dict[str, Any] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded),
    **dict.fromkeys(("strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"), _searched),
    "format": _formatted,
    "join": lambda separator, items: len(separator) * len(items),
    "replace": _replaced,
}
_FILTER_ESTIMATES: dict[str, Any] = {
    **dict.fromkeys(("batch", "center", "slice"), _padded),
    **dict.fromkeys(("groupby", "sort"), lambda items, *_, **__: 128 * len(items)),  # a key for each character
    "format": _interpolated,
    "indent": _indented,
    "join": lambda items, d="", attribute=None: len(str(d)) * len(items),
    "replace": _replaced,
    "round": _rounded,
    "sum": lambda items, attribute=None, start=0: len(items) * _weigh_all(items) / _COMPARISONS_PER_BYTE,
    "trim": _searched,
}


def current_budget() -> Budget:
    return _budget.get()


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    budget = _budget.get()
    return tuple(budget.hold_all(one) if isinstance(one, Iterator) else one for one in arguments)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    estimate, first = _FILTER_ESTIMATES.get(name), int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        budget = _budget.get()
        if estimate:
            arguments = _listed(arguments)
            budget.expect(estimate(*arguments[first:], **keywords))
        result = function(*arguments, **keywords)
        return iter(budget.hold_all(result)) if isinstance(result, GeneratorType) else budget.hold(result)

    return run


def _for_numbers(test: Any) -> Callable[..., bool]:
    """These tests use `%`, which would format a string."""
    return lambda value, *others, **keywords: test(+value, *others, **keywords)


class _Namespace(jinja2.utils.Namespace):
    """The one thing that a template can change, and so cannot be weighed. It does not print what it holds."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Metering(jinja2.visitor.NodeTransformer):
    """Brings the budget to what Jinja compiles to plain Python, without a call to the environment."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> Any:
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("copy", part) for part in node.nodes]
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through("hold", nodes.Const(None))))
            node.test = node.test and _through("hold", node.test)
        elif isinstance(node, nodes.AssignBlock):
            node.filter = _through("hold", node.filter)
            if isinstance(target := node.target, nodes.NSRef):  # only a plain assignment checks that it is a namespace
                return [nodes.Assign(target, nodes.Getattr(nodes.Name(target.name, "load"), target.attr, "load")), node]
        makes_work = isinstance(
            node, nodes.List | nodes.Tuple | nodes.Dict | nodes.Getitem | nodes.Concat | nodes.Compare | nodes.Test
        )
        return _through("hold", node) if makes_work and getattr(node, "ctx", "load") == "load" else node


def _through(name: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, f"budget {name}", [], [], None, None)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "-", "*", "%", "**"])

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        offered = {**self.filters, **filters}
        self.filters = {name: _metered(name, offered[name]) for name in offered.keys() - set(_WITHHELD_FILTERS)}
        self.filters["budget hold"] = lambda value: _budget.get().hold(value)
        self.filters["budget copy"] = lambda value: _budget.get().copy(value)
        self.tests |= {name: _for_numbers(self.tests[name]) for name in ("odd", "even", "divisibleby")}
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def load(self, source: str) -> jinja2.Template:
        tree = _Metering().visit(self.parse(source))
        return self.from_string(tree.set_lineno(1).set_environment(self))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """A class's methods, such as dict.update, would get round the checks on its instances."""
        is_withheld = isinstance(obj, type) or (attr in _WITHHELD_METHODS and callable(value))
        return not is_withheld and super().is_safe_attribute(obj, attr, value)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        budget = _budget.get()
        given = {name: value for name, value in keywords.items() if name not in ("_loop_vars", "_block_vars")}
        is_wrapper = isinstance(function, FunctionType)  # as the sandbox makes for str.format
        method = getattr(function, "__wrapped__", function) if is_wrapper else function
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str) and (estimate := _METHOD_ESTIMATES.get(method.__name__)):
            arguments = _listed(arguments)
            budget.expect(estimate(subject, *arguments, **given))
        budget.expect(_weigh_all(*arguments, *given.values()))  # a macro may gather them in one value
        return budget.hold(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            budget.expect_bits((left.bit_length() - 1) * right)
        elif operator == "*":
            for repeated, count in ((left, right), (right, left)):
                if isinstance(repeated, str | list | tuple):
                    size = len(repeated) if isinstance(repeated, str) else budget.weigh(repeated)
                    budget.expect(size * _largest(count))
        elif operator == "%" and isinstance(left, str):
            budget.expect(_interpolated(left, *(right if isinstance(right, tuple) else [right])))
        return budget.hold(super().call_binop(context, operator, left, right))


def render_within_budget(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    token = _budget.set(Budget(variables))
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)
