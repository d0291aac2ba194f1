"""Results to stdout, progress to stderr."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sentkit.distillation.report import DistillReport
    from sentkit.engines.report import BuildReport
    from sentkit.reporting.page import Page

MAX_FLIPS_SHOWN = 5
_BAR_WIDTH = 20
_LOG_INTERVAL_SECONDS = 15
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Return `text` on one line, with no terminal control sequence."""
    return _CONTROL_CHARACTERS.sub(" ", text)


class ProgressHandler(logging.Handler):
    """On a terminal, progress overwrites its own line. In a log file, it is written at intervals."""

    def __init__(self) -> None:
        super().__init__()
        self._last_progress_time = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        line, is_progress = prefix + escape_controls(record.getMessage()), hasattr(record, "fraction")
        if sys.stderr.isatty():
            if is_progress:
                line = f"[{'#' * round(_BAR_WIDTH * record.__dict__['fraction']):<{_BAR_WIDTH}}] {line}"
            print(f"\x1b[K{line}", end="\r" if is_progress else "\n", file=sys.stderr, flush=True)
        elif not is_progress or record.created - self._last_progress_time >= _LOG_INTERVAL_SECONDS:
            self._last_progress_time = record.created if is_progress else self._last_progress_time
            print(line, file=sys.stderr, flush=True)


def print_line(line: str) -> None:
    """Print `line` to stdout."""
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)  # erases the progress bar
    print(line, flush=True)


def print_json(value: Any) -> None:
    """Print `value` as indented JSON."""
    print_line(json.dumps(value, ensure_ascii=False, indent=2))


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print `title`, then `rows` under `columns`. No cell is interpreted as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(name), overflow="fold") for name in columns), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_controls(cell)[:240]) for cell in row))
    print_line(f"\n{escape_controls(title)}")
    Console(width=None if sys.stdout.isatty() else 120).print(table)


def print_page(page: "Page") -> None:
    """Print the title, lines and tables of `page`."""
    print_line("\n  ".join(map(escape_controls, [page.title, *page.lines])))
    for table in page.tables:
        print_table(table.title, table.columns, table.display_rows)


def print_gate_report(report: "BuildReport | DistillReport", as_json: bool, footer: str) -> None:
    """Print `report` as JSON, or as its page and any `footer`. Then raise GateError unless it has passed."""
    if as_json:
        print_json(report.model_dump())
    else:
        print_page(report.to_page(MAX_FLIPS_SHOWN))
        if footer:
            print_line(footer)
    report.raise_if_refused()
