"""Escape codes in a user's text reach the terminal as text, on each way that leads there."""

import json
import os
import pty
import select
import subprocess
from pathlib import Path

from penstock import results
from penstock.cli import output
from penstock.target import running_target

from ..framework.fork_server import PROGRAM
from ..framework.waiting import wait_until

# These set the window's title, and clear the screen by a C1 control.
CODES = "\x1b]0;x\x07\x9b2J"
SHOWN = r"\x1b]0;x\x07\x9b2J"


def is_text(printed):
    return SHOWN in printed and not set(printed) & set("\x1b\x07\x9b")


def test_table_with_its_headings_and_progress(capsys):
    output.print_table([CODES], [[CODES]])
    with output.steps() as progress:
        progress(CODES)
    printed = capsys.readouterr()
    assert is_text(printed.out) and printed.out.count(SHOWN) == 2 and is_text(printed.err)


def test_mistake_in_a_plan(penstock, tmp_path):
    (tmp_path / "plan.toml").write_text(f"{json.dumps(CODES)} = 1\n")
    assert is_text(penstock("run", "--check", "plan.toml", status=1).stderr)


def test_usage_error(penstock):
    assert is_text(penstock("job", "list", CODES, status=2).stderr)
    assert is_text(penstock("job", "list", f"--{CODES}", status=2).stderr)


def test_paths_of_a_report_and_a_comparison(penstock, tmp_path):
    (folder := tmp_path / CODES).mkdir()
    sample = Path(__file__).with_name("fixtures") / "results-v2-bdev.json"
    (folder / results.FILE_NAME).write_bytes(sample.read_bytes())
    assert is_text(penstock("report", folder).stdout)
    assert is_text(penstock("report", folder, folder).stdout)


def test_error_on_the_live_screen_of_top(state_dir):
    terminal, far_end = pty.openpty()
    printed = bytearray()

    def shows(text):
        while select.select([terminal], [], [], 0)[0]:
            printed.extend(os.read(terminal, 1 << 16))
        return text.encode() in printed

    with running_target(state_dir / CODES) as running:
        command = [PROGRAM, "top", "-d", "0.1", "-r", running.client.rpc_socket]
        streams = {"stdin": far_end, "stdout": far_end, "stderr": far_end}
        with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams) as top:
            try:
                wait_until(lambda: shows("no disks"))
                running.stop()
                wait_until(lambda: shows("Still watching"))
            finally:
                top.kill()
    os.close(terminal)
    os.close(far_end)
    assert SHOWN.encode() in printed and b"\x1b]0;" not in printed
