"""Plain --help in groups. Typer's own tables cut long flags short on a narrow terminal, and take long to import."""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from headrace.core.checks import closest


class GroupedFlags(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser would suggest any flag that shares a word with an unknown one."""
        ctx.meta["words"] = list(args)  # whose order it does not keep
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export its class
            refusal: Any = error
            if hasattr(refusal, "possibilities"):
                flags = [flag for one in self.get_params(ctx) for flag in (*one.opts, *one.secondary_opts)]
                close = closest(refusal.option_name.lstrip("-"), [flag[2:] for flag in flags if flag[1] == "-"])
                refusal.possibilities = None
                refusal.message += f". Did you mean --{close}?" if close else ". --help lists the flags."
            raise

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write(
            formatter,
            (
                (_title(parameter, f"{parameter.param_type_name.title()}s"), record)
                for parameter in self.get_params(ctx)
                if (record := parameter.get_help_record(ctx))
            ),
        )


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        _write(
            formatter,
            ((_title(one, "Commands"), (name, one.get_short_help_str(200))) for name, one in self.commands.items()),
        )


def _title(item: object, default: str) -> str:
    return title if isinstance(title := getattr(item, "rich_help_panel", None), str) else default


def _write(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for title, row in rows:
        groups.setdefault(title, []).append(row)
    for title, group in groups.items():
        if group:
            with formatter.section(title):
                formatter.write_dl(group)
