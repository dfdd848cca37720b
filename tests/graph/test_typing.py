"""A user's typed graph, with postponed annotations, runs and passes mypy."""

import subprocess
import sys
from pathlib import Path

from support import typed_graph


def test_it_runs():
    assert typed_graph.main() == ({"answer": "ADA: 2 left"}, 4)


def test_mypy_accepts_it(tmp_path):
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"]
    done = subprocess.run(
        [*command, Path(typed_graph.__file__)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
