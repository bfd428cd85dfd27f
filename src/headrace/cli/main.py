"""The entry point, where errors become one line and an exit status."""

import io
import sys
from typing import Annotated

import typer

from headrace import __version__
from headrace.cli.arguments import rewrite
from headrace.cli.bench import bench
from headrace.cli.chat.command import chat
from headrace.cli.conformance import conformance
from headrace.cli.doctor import doctor
from headrace.cli.downloads import list_, pull, rm
from headrace.cli.generate import generate
from headrace.cli.help import GroupedCommands, GroupedFlags
from headrace.cli.plan import plan
from headrace.cli.quantize import quality, quantize
from headrace.cli.serve import run_batch, serve
from headrace.cli.terminal_text import printable
from headrace.cli.transcribe import transcribe
from headrace.core.errors import HeadraceError

app = typer.Typer(
    cls=GroupedCommands,
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={
        "max_content_width": 120,
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
_GROUPS = {
    "Run a model": (serve, generate, chat, transcribe, run_batch),
    "Downloads": (pull, list_, rm),
    "Quantise": (quantize, quality),
    "Plan, measure and check": (plan, bench, doctor, conformance),
}
for title, commands in _GROUPS.items():
    for command in commands:
        name = command.__name__.rstrip("_").replace("_", "-")
        app.command(name, cls=GroupedFlags, rich_help_panel=title)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"headrace {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run and serve models straight from their published checkpoints."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    try:
        app(rewrite(sys.argv[1:]), prog_name="headrace")
    except HeadraceError as error:
        sys.exit(printable(f"error: {error}"))
    except MemoryError:
        sys.exit(
            "error: Out of memory. Lower --kv-cache-tokens or --max-num-batched-tokens, or use --quantization int4."
        )
    except OSError as error:
        sys.exit(printable(f"error: {error}"))
