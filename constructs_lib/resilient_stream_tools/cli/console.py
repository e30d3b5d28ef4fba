"""Print lines, tables and progress bars. All text is escaped, and none of it is interpreted as Rich markup."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import TextIOWrapper
from textwrap import indent

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from resilient_stream_runtime.model.chunks import chunk_by_count

from ..terminal_text import escape_unprintable

_ROWS_PER_TABLE = 1000  # Rich holds a whole table in memory.

if isinstance(sys.stdout, TextIOWrapper):  # An encoding error must not abort a report on a non-UTF-8 terminal.
    sys.stdout.reconfigure(errors="backslashreplace")

_stdout = Console(highlight=False)
_stderr = Console(highlight=False, stderr=True)


def print_line(line: str = "", style: str = "") -> None:
    _stdout.print(Text(escape_unprintable(line), style), soft_wrap=True)


def print_error(line: str) -> None:
    _stderr.print(Text(escape_unprintable(line)), soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_json_stream(fields: Mapping[str, object], **lists: Iterable[object]) -> None:
    """Print one object with `fields` and `lists`. The lists are streamed, because they may not fit in memory."""
    print(json.dumps(fields, indent=2).removesuffix("\n}"), end="")
    for name, entries in lists.items():
        print(f',\n  "{name}": [', end="")
        for index, entry in enumerate(entries):
            print("," if index else "", indent(json.dumps(entry), "    "), sep="\n", end="")
        print("]", end="")
    print("\n}")


def print_field(label: str, value: str, style: str = "") -> None:
    _stdout.print(Text.assemble((f"  {label:<14}", "dim"), (escape_unprintable(value), style)), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for page in chunk_by_count(rows, _ROWS_PER_TABLE):
        table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
        for heading in headings:
            table.add_column(heading, overflow="fold")
        for row in page:
            table.add_row(
                *(Text(f"{cell:,}" if isinstance(cell, int) else escape_unprintable(str(cell))) for cell in row)
            )
        _stdout.print(table)


@contextmanager
def show_progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function that sets the completed count. The bar is shown only on a terminal."""
    count_format = "{task.completed:,}" + ("" if total is None else f" of {total:,}")
    columns = TextColumn(title), BarColumn(), TextColumn(count_format), TimeElapsedColumn()
    bar = Progress(*columns, console=_stderr, transient=True, redirect_stdout=False, disable=not _stderr.is_terminal)
    with bar:
        task = bar.add_task(title, total=total)
        yield (lambda _count: None) if bar.disable else lambda count: bar.update(task, completed=count)
