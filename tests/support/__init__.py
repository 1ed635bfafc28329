"""What the tests share."""

import os
import re
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BARE_PYTHON = f"{sys.prefix}/bare/bin/python"  # has plain `ray` and nothing else
EMPTY_PYTHON = os.environ.get("LAB_EMPTY_PYTHON")  # has no library, and sees neither this checkout nor HOME


def wait_for(condition, timeout=60):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true after {timeout} s: {result!r}"
        time.sleep(0.05)
    return result


def printed():
    """Returns what `capfd` holds. Polling its `readouterr()` would lose a line that is written meanwhile."""
    return "".join(Path(f"/proc/self/fd/{descriptor}").read_text(errors="replace") for descriptor in (1, 2))


def examples_of(page):
    """Returns the Python blocks of a page of the manual, as one program."""
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
