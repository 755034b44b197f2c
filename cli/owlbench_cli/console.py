"""Terminal output. User-supplied text is escaped, and never interpreted as markup."""

import logging
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from owlbench._internal.text import escape_unprintable
from owlbench.errors import Parameter
from owlbench_cli.options import format_flag

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

_PIPE_WIDTH = 200  # columns when the stream is not a terminal, where rich's default is 80


@cache
def get_console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def make_text(content: str, style: str = "") -> Text:
    from rich.text import Text

    return Text("\n".join(escape_unprintable(line) for line in content.split("\n")), style=style)


def print_text(content: str = "", style: str = "", *, stderr: bool = False) -> None:
    get_console(stderr=stderr).print(make_text(content, style), soft_wrap=True)


def make_table(*headers: str, text_column_count: int = 1) -> Table:
    """Return a table whose first `text_column_count` columns are left-aligned, and the rest right-aligned.

    Pass user-supplied cells through `make_text`.
    """
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(
            make_text(header), justify="left" if index < text_column_count else "right", overflow="fold"
        )
    return table


def show_progress[T](items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Yield `items`, with a progress bar on stderr, or a line every 10 seconds if that is not a terminal."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = get_console(stderr=True)
    remaining = TimeRemainingColumn()
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), remaining, "left")
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task_id = progress.add_task(description, total=total)
        task, last_log_seconds = progress.tasks[0], 0.0
        for item in items:
            yield item
            progress.advance(task_id)
            if progress.disable and (elapsed := task.elapsed or 0) > last_log_seconds + 10:
                last_log_seconds = elapsed
                print_text(
                    f"{description}: {task.completed:.0f}/{total}, {remaining.render(task)} left", stderr=True
                )


class NoticeHandler(logging.Handler):
    """A logging handler that prints the library's notices on stderr, with each `Parameter` as a flag."""

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(record.args, tuple):
            record.args = tuple(
                format_flag(arg) if isinstance(arg, Parameter) else arg for arg in record.args
            )
        print_text(self.format(record), "yellow" if record.levelno >= logging.WARNING else "", stderr=True)
