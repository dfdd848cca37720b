"""A user's typed graph, with postponed annotations, runs and passes mypy."""

import subprocess
import sys

import pytest
from support import typed_graph
from support.processes import ROOT


def test_it_runs():
    assert typed_graph.main() == ({"answer": "ADA: 2 left"}, 4)


@pytest.mark.thorough
def test_mypy_accepts_it():
    # From the root, to share the settings and the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", "--strict", typed_graph.__file__]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
