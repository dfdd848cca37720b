"""The docs' examples run, and what the docs list is what the code has.

A Python block that begins with `# name.py` is saved under that name. The others make one script a
page. In a console block, each line under a command must be part of what the command prints.
"""

import importlib
import os
import pkgutil
import re
import runpy
import subprocess
import sys

import pytest
from support.processes import ROOT

import towpath.langgraph
from towpath.core.events import EVENT_TYPES, HistoryPruned, RunEnded, TaskDropped
from towpath.core.status import RUN_MOVES, TASK_MOVES
from towpath.engine.timeline import _kind

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def output_of(command, folder):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    env = os.environ | {"PATH": path}
    return subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:python|console)")], ids=lambda p: p.name
)
@pytest.mark.thorough
def test_examples(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = ""
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / named[1]).write_text(code)
        else:
            script += code
    (tmp_path / "page.py").write_text(script)
    done = output_of("python page.py", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")

    for session in blocks(page, "console"):
        for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
            command, *expected = step.splitlines()
            done = output_of(command, tmp_path)
            assert done.returncode != 2, done.stderr
            assert [line for line in expected if line not in done.stdout] == [], done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="ignore")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]


def diagram(moves):
    arrows = [f"    {old} --> {new}\n" for old, news in moves.items() for new in news]
    return "stateDiagram-v2\n" + "".join(arrows)


def test_the_status_diagrams_are_the_tables():
    drawn = blocks(ROOT / "docs/architecture.md", "mermaid")
    assert drawn == [diagram(TASK_MOVES), diagram(RUN_MOVES)]


def test_the_public_api_is_the_documented_list():
    rows = re.findall(r"^\| `(towpath[\w.]*)` \|(.*)", (ROOT / "docs/api.md").read_text(), re.M)
    documented = {}
    for module, cells in rows:
        documented.setdefault(module, set()).update(re.findall(r"`(\w+)`", cells))
    aliases = pkgutil.walk_packages(towpath.langgraph.__path__, "towpath.langgraph.")
    modules = map(
        importlib.import_module,
        [
            "towpath",
            "towpath.agents",
            "towpath.server",
            "towpath.testing",
            *(module.name for module in aliases),
        ],
    )
    assert {m.__name__: set(m.__all__) for m in modules if hasattr(m, "__all__")} == documented


def test_the_reference_is_that_of_the_code():
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == written, "Run `make reference`."


def test_the_kinds_of_event_are_the_documented_ones():
    section = (ROOT / "docs/engine.md").read_text().partition("| Kinds | |")[2].split("\n\n")[0]
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| [^|]*", section, re.MULTILINE)))
    by_status = {"task_skipped", "task_aborted", "task_cancelled"}
    by_status |= {"run_succeeded", "run_failed", "run_cancelled"}
    plain = {*EVENT_TYPES.values(), HistoryPruned} - {TaskDropped, RunEnded}
    kinds = {_kind(kind._make([None] * len(kind._fields))) for kind in plain}
    never_shown = {"task_progressed", "budget_used"}
    never_shown |= {"run_crashed", "crashes_forgiven", "effect_redeclared"}
    assert (kinds | by_status) - never_shown == set(documented)
