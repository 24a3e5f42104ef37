"""Lays out a command's `--help`. typer's own tables would cut long defaults short at 80 columns."""

import shutil
import textwrap
from typing import Any

import typer.core

from tts_jax.options import Section

_LEFT, _NARROWEST, _WIDEST = 32, 60, 120


class Command(typer.core.TyperCommand):
    """Its epilog holds its examples, one to a line."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)
        parameters: list[Any] = self.params
        for section in Section:
            if own := [each for each in parameters if each.rich_help_panel == section.value]:
                formatter.write(f"\n{section.value}:\n")
                formatter.write("".join(_row(_spelling(each), each.help, width) for each in own))
        formatter.write("\nHelp:\n" + _row("-h, --help", "Show this help.", width))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(f"\nExamples:\n{textwrap.indent(self.epilog or '', '  ')}\n")


def _spelling(parameter: Any) -> str:
    if isinstance(parameter, typer.core.TyperArgument):
        return parameter.name.upper()
    flag, value = parameter.opts[0], parameter.metavar or ""
    return f"--{value}{flag[2:]}" if parameter.is_flag else f"{flag} {value}"


def _row(left: str, text: str, width: int) -> str:
    lines = textwrap.wrap(text, width - _LEFT, break_long_words=False, break_on_hyphens=False)
    return f"  {left}  ".ljust(_LEFT) + f"\n{' ' * _LEFT}".join(lines) + "\n"
