import logging
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from flare_common.console.progress import Meter, format_duration

WORK = """
import logging, time
from flare_common.console.progress import LogHandler, Meter
logging.basicConfig(level="INFO", handlers=[LogHandler()], format="%(message)s")
meter = Meter(logging.getLogger())
for done in range(1, 5):
    meter.show(f"Step {done}", "[/bold]\\x1b]0;title", done, 4)
    logging.info("between [red]")
print("result")
"""


def test_a_log_gets_a_line_now_and_then_with_the_time_left(caplog):
    caplog.set_level(logging.INFO)
    now = 0
    meter = Meter(logging.getLogger("work"), lambda: now)
    for now in range(13):
        meter.show(f"Step {88 + now}", "fine", 88 + now, 100, keep=now == 6)
    assert caplog.messages == [
        "Step 88: fine",
        "Step 93: fine; 7 s left",
        "Step 94: fine; 6 s left",
        "Step 99: fine; 1 s left",
        "Step 100: fine",
    ]


def work(stderr, term="xterm"):
    environment = {"TERM": term, "COLUMNS": "80", "PYTHONUTF8": "1"}
    command = [sys.executable, "-c", WORK]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, env=environment)


def on_a_terminal(term):
    ours, theirs = pty.openpty()
    done = work(theirs, term)
    os.close(theirs)
    shown = b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as screen:
        while more := screen.read(65536):
            shown += more
    assert done.stdout == b"result\n"
    return shown.decode()


def test_a_terminal_gets_a_bar_with_the_log_above_it():
    shown = on_a_terminal("xterm")
    assert "━" in shown and "[/bold]" in shown and "\x1b]" not in shown
    assert shown.count("\x1b[2Kbetween [red]\r\n") >= 3
    assert "Step 1:" not in shown and "Step 4:" in shown


def test_a_pipe_and_a_dumb_terminal_get_plain_lines():
    for shown in (work(subprocess.PIPE).stderr.decode(), on_a_terminal("dumb")):
        assert "Step 1: [/bold]" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.0214, "21 ms"), (0.9999, "1 s"), (89.9, "90 s"), (90, "1.5 min"), (1e7, "116 days")],
)
def test_durations(seconds, text):
    assert format_duration(seconds) == text
