import os
import pty
import re
import subprocess

import pytest
from support.processes import TOWPATH, environment

APP = """
import time
from pathlib import Path
from towpath import DAG, get_runtime

flow = DAG()
flow.task(lambda: [1, 2, 3], name="[red]items")
flow.task(lambda item: item, name="each", for_each="[red]items")

@flow.task(estimate="1h")
def crunch(each):
    get_runtime().progress(25, 200)
    while not Path("seen").exists():
        time.sleep(0.01)
"""


@pytest.mark.thorough
def test_a_terminal_gets_a_row_for_each_task_with_bars(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    terminal, child_end = pty.openpty()
    env = environment(TERM="xterm", COLUMNS="100", LINES="30")
    command, screen = [*TOWPATH, "run", "app.py"], b""
    with subprocess.Popen(command, cwd=tmp_path, stdout=child_end, env=env) as child:
        try:
            while b"25/200" not in screen:
                screen += os.read(terminal, 65536)
        finally:
            (tmp_path / "seen").touch()
        while b"succeeded" not in screen:
            screen += os.read(terminal, 65536)
    os.close(terminal)
    os.close(child_end)

    text = re.sub(r"\x1b\[[\d;?]*\w", "", screen.decode())
    assert child.returncode == 0
    assert re.search(r"\[red\]items +completed +1 +\d", text)
    assert re.search(r"each +completed .*━+ 3/3", text)
    assert re.search(r"crunch +running +1 .*━.* 25/200", text)
    assert re.search(r"about (1h|59m).* left", text)
