"""`headrace pull`, `list` and `rm`."""

import json
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace.cli.flags import dataclass_flags
from headrace.cli.terminal_text import printable, tell
from headrace.core.errors import ModelError
from headrace.core.options import EngineOptions
from headrace.core.resources import format_bytes

if TYPE_CHECKING:
    from headrace.loading.local_models import LocalModel

_PULL_OPTIONS = """
    revision download_dir hf_token load_format mmproj language_model_only quantization dtype backend skip_memory_check
"""
_JSON_FIELDS = "name source path num_bytes modified problem family quantization task num_parameters context_length"
_TITLES = ("NAME", "SIZE", "TYPE", "TASK", "FROM", "MODIFIED")
_cache_flag = dataclass_flags(EngineOptions, "engine", "Options", only=["download_dir"])


@dataclass_flags(EngineOptions, "engine", "Options", only=_PULL_OPTIONS.split())
def pull(
    models: Annotated[list[str], typer.Argument(help="Hub names, such as Qwen/Qwen3-0.6B or owner/name:Q4_K_M.")],
    *,
    engine: dict[str, Any],
) -> None:
    """Download models. After an interruption, the same command goes on where it stopped."""
    from headrace.cli.download_progress import showing_downloads
    from headrace.loading.pull import pull as download

    for name in models:
        try:
            with showing_downloads() as on_progress:
                model = download(EngineOptions.from_keywords({"model": name, **engine}), on_progress)
        except KeyboardInterrupt:
            tell("headrace: The download is stopped. The same command resumes it.")
            raise
        place = "in Ollama's store" if model.source == "ollama" else "downloaded"
        print(printable(f"{model.name} is {place}: {format_bytes(model.num_bytes)}."))


@_cache_flag
def list_(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Say why a model cannot run.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    *,
    engine: dict[str, Any],
) -> None:
    """List the models on this machine: those in the hub's cache, and Ollama's."""
    from headrace.loading import hub_cache
    from headrace.loading.local_models import all_downloads
    from headrace.weights import ollama

    models = all_downloads(engine["download_dir"])
    if as_json:
        print(
            json.dumps([{name: getattr(model, name) for name in _JSON_FIELDS.split()} for model in models], default=str)
        )
    elif models:
        _print_table(models, verbose)
    else:
        tell("No model is on this machine. `headrace pull Qwen/Qwen3-0.6B` downloads one.")
    for folder in hub_cache.damaged_folders(engine["download_dir"]):
        tell(f"headrace: {folder} is left out, since it is damaged. Pull it again, or delete it.")
    for notice in ollama.closed_stores():
        tell(f"headrace: {notice}")
    if not (verbose or as_json) and any(model.problem for model in models):
        tell("--verbose says why a model cannot run.")


@_cache_flag
def rm(
    models: Annotated[list[str], typer.Argument(help="Names as `headrace list` gives them.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first, even at a terminal.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only name what would be removed.")] = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Remove models from the hub's cache. Files that another model needs stay."""
    from headrace.loading.removal import plan_removal

    removal = plan_removal(*models, download_dir=engine["download_dir"])
    names, size = " and ".join(removal.names), format_bytes(removal.num_bytes)
    print(printable("\n  ".join([f"Removing {names} frees {size}:", *removal.filenames])), flush=True)
    if dry_run:
        return
    if not yes and sys.stdin and sys.stdin.isatty() and not typer.confirm("Remove these files?", err=True):
        raise ModelError("Nothing has been removed.")
    removal.execute()
    print(printable(f"Removed {names}."))


def _print_table(models: Sequence["LocalModel"], with_problems: bool) -> None:
    rows = [_TITLES, *map(_cells, models)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, problem in zip(rows, ["", *(model.problem for model in models)], strict=True):
        cells = [cell.rjust(widths[1]) if index == 1 else cell.ljust(widths[index]) for index, cell in enumerate(row)]
        print(printable("  ".join(cells).rstrip() + f"\n  {problem}" * bool(problem and with_problems)))


def _cells(model: "LocalModel") -> tuple[str, ...]:
    about: tuple[str, str] = (model.quantization, model.task)
    if model.problem:
        about = "-", "unfinished" if model.is_unfinished else "cannot run"
    modified = time.strftime("%Y-%m-%d %H:%M", time.localtime(model.modified))
    return model.name, format_bytes(model.num_bytes), *about, model.source, modified
