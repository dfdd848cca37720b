"""Runs a module of programs on LangGraph and under the alias, and compares what they observe.

A program is a public generator function of the module that yields what it sees. It imports
`langgraph` as any user's code does. If it has a parameter, it is given a `Side`, and is run through
the sync and the async API. Each library runs all of a module's programs in one child process.

    test_agents = same_under_the_alias("libraries.agent_programs")

`python -m support.aliased MODULE [PROGRAM ...]` prints the differences.
"""

import ast
import asyncio
import functools
import importlib
import inspect
import pickle
import sqlite3
import subprocess
import sys
import tempfile
import traceback
import uuid
import warnings
from pathlib import Path

import pytest

from support.peers import Side, _first_difference, plain
from support.processes import ROOT, environment

QUIET = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
ALIASED = [sys.executable, "-m", "towpath.langgraph"]


def durable_saver(side):
    """Return a saver on a new SQLite file, or in memory for the async API, which that lacks."""
    if side.is_async:
        return side.InMemorySaver()
    return side.SqliteSaver(sqlite3.connect(f"{uuid.uuid4()}.db", check_same_thread=False))


def same_under_the_alias(module):
    """Return a test with a case for each program of the module, which is not imported here."""

    @pytest.mark.thorough
    @pytest.mark.parametrize("case", _cases(module))
    def test(case):
        ours, peer = _observations(module)
        _compare(ours[case], peer[case])

    return test


def _cases(module):
    source = (ROOT / "tests" / f"{module.replace('.', '/')}.py").read_text()
    return [
        node.name + way
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and node.name[0] != "_"
        and not node.decorator_list
        and any(isinstance(it, ast.Yield | ast.YieldFrom) for it in ast.walk(node))
        for way in (("-sync", "-async") if node.args.args else ("",))
    ]


@functools.cache
def _observations(module, *programs):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("ours", "peer")]
        children = [
            subprocess.Popen(
                [*python, "-m", "support.aliased", "--observe", file, module, *programs],
                cwd=folder,
                env=environment(**QUIET),
            )
            for python, file in zip((ALIASED, [sys.executable]), files, strict=True)
        ]
        try:
            assert [child.wait() for child in children] == [0, 0]
        finally:
            for child in children:
                child.kill()
        return [pickle.loads(file.read_bytes()) for file in files]


def _compare(ours, peer):
    assert isinstance(peer, list), f"on LangGraph: {peer}"
    assert isinstance(ours, list), f"under the alias: {ours}"
    for place, pair in enumerate(zip(ours, peer, strict=False)):
        assert pair[0] == pair[1], f"observation {place}: {_first_difference(*pair)}"
    assert len(ours) == len(peer) > 0


def _observe(module, case):
    """Return what the program has seen, or the traceback of its error."""
    name, _, way = case.partition("-")
    seen = getattr(module, name)(*[Side("langgraph", way == "async")] if way else [])

    async def read():
        return [plain(it) async for it in seen]

    try:
        observed = asyncio.run(read()) if inspect.isasyncgen(seen) else [plain(it) for it in seen]
        return pickle.loads(pickle.dumps(observed))
    except Exception:
        return traceback.format_exc(-8)


def _child(file, module, *programs):
    imported = importlib.import_module(module)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", category=importlib.import_module("towpath").TowpathWarning)
    cases = [it for it in _cases(module) if not programs or it.partition("-")[0] in programs]
    Path(file).write_bytes(pickle.dumps({case: _observe(imported, case) for case in cases}))


def _print_differences(*arguments):
    ours, peer = _observations(*arguments)
    for case in peer:
        try:
            _compare(ours[case], peer[case])
        except AssertionError as error:
            print(f"{case}: {error}\n")
    print(f"{len(peer)} cases were compared.")


if __name__ == "__main__":
    _child(*sys.argv[2:]) if sys.argv[1] == "--observe" else _print_differences(*sys.argv[1:])
