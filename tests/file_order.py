"""A pytest plugin that runs the slowest files first, so that no worker starts one when the others are finishing.

`make test` loads it. `make test ARGS=--record-file-order` rewrites file_order.txt from the measured durations.
"""

from collections import Counter
from pathlib import Path

import pytest

ORDER_PATH = Path(__file__).with_suffix(".txt")
_seconds_by_file = Counter()


def pytest_addoption(parser):
    parser.addoption("--record-file-order", action="store_true", help=f"Rewrite {ORDER_PATH.name} from this run.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(ORDER_PATH.read_text("utf-8").splitlines())}
    # A file that is not listed may be slow, so it runs first.
    items.sort(key=lambda item: ranks.get(item.nodeid.partition("::")[0], -1))


def pytest_runtest_logreport(report):
    _seconds_by_file[report.fspath] += report.duration


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("record_file_order") and not hasattr(config, "workerinput"):
        ORDER_PATH.write_text("".join(f"{name}\n" for name, _ in _seconds_by_file.most_common()), "utf-8")
        for name, seconds in _seconds_by_file.most_common():
            terminalreporter.write_line(f"{seconds:7.1f} s  {name}")
