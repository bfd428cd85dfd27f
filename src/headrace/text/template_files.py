"""Reads chat templates from a checkpoint's files, and from those that a user names."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.text_files import read_json_object, read_text

Templates = dict[str, str]  # by name: "default", and perhaps "tool_use"


def checkpoint_templates(find: Callable[[str], Path | None], config: Mapping[str, Any], check: Checker) -> Templates:
    """`config` is tokenizer_config.json."""
    if path := find("chat_template.jinja"):
        templates = {"default": _template_in(path, read_text(path, ModelError), ModelError)}
        if path := find("additional_chat_templates/tool_use.jinja"):
            templates["tool_use"] = _template_in(path, read_text(path, ModelError), ModelError)
        return templates
    if not config.get("chat_template") and (path := find("chat_template.json")):
        config = read_json_object(path, ModelError)
    return _named(config.get("chat_template") or [], check)


def given_templates(given: object, error: type[Exception]) -> Templates:
    """From a template, or the path of a file. Either may be JSON that holds templates, as transformers saves them."""
    text = Checker(error).text("chat_template", os.fspath(given) if isinstance(given, os.PathLike) else given)
    if os.path.isfile(path := Path(os.path.expanduser(text))):
        origin, text = str(path), read_text(path, error)
    elif "{" not in text:
        raise error(f"chat_template {show(text)} is neither a file nor a Jinja template. Check the path.")
    else:
        origin = ""
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError) as failure:
        if origin.lower().endswith(".json"):
            raise error(f"{origin} is not valid JSON ({failure}). If it is plain Jinja, name it .jinja.") from None
        return {"default": _template_in(path, text, error) if origin else text}
    inside = saved.get("chat_template") if isinstance(saved, dict) else saved
    templates = _named(inside or [], Checker(error, f"In {origin or 'the JSON given'}, "))
    if not templates.get("default"):
        raise error(
            f"{origin or 'The chat template'} is JSON with no default chat_template in it. Give the template itself, "
            "which is often in chat_template.jinja."
        )
    return templates


def _named(given: Any, check: Checker) -> Templates:
    if isinstance(given, str):
        given = {"default": given}
    if isinstance(given, dict):
        given = [{"name": name, "template": template} for name, template in given.items()]
    if not isinstance(given, list) or not all(isinstance(entry, dict) for entry in given):
        check.refuse("chat_template", given, "a string, or a list of objects with a name and a template")
    return {
        check.text("a chat_template's name", entry.get("name")): check.text("chat_template", entry.get("template"))
        for entry in given
    }


def _template_in(path: Path, source: str, error: type[Exception]) -> str:
    """White space is part of a template, as in transformers, so what an editor may have left is only pointed out."""
    body = source.rstrip()
    tail = source[len(body) :].removesuffix("\n")  # Jinja drops that one, and the one after a statement
    if not body:
        raise error(f"{path} is empty. Put a chat template in it, or remove it.")
    if re.fullmatch(r"[^-][%}]}", body[-3:]) and (tail.removeprefix("\n") if body.endswith("%}") else tail):
        logger.warning("%s ends in blank lines or spaces, which go into each prompt. Remove them if unmeant.", path)
    return source
