"""A name that is imported only for type checking stops nothing that can do without it."""

import sys
from importlib import import_module
from pathlib import Path

import pytest
import support

from towpath import InvalidFlowError, StateGraph

SOURCE = (Path(support.__file__).parent / "only_for_type_checkers.py").read_text()
NEEDS_3_14 = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not lazy")


@pytest.fixture(params=["as text", pytest.param("lazy", marks=NEEDS_3_14)])
def flows(request, tmp_path, monkeypatch):
    source = SOURCE.replace("from __future__ import annotations", "")
    (tmp_path / "annotated_flows.py").write_text(source if request.param == "lazy" else SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("annotated_flows")
    del sys.modules["annotated_flows"]


@pytest.mark.parametrize("program", ["graph", "record_states", "dag", "functions", "tools"])
def test_a_program_runs(flows, program):
    getattr(flows, program)()


def test_a_tool_needs_the_types_of_what_the_model_fills_in(flows):
    with pytest.raises(InvalidFlowError, match="'Decimal' is not defined"):
        flows.a_tool_of_an_unknown_type()


def test_a_state_needs_what_says_how_a_key_is_written(flows):
    with pytest.raises(InvalidFlowError, match="'concat' is not defined"):
        StateGraph(flows.WithoutItsReducer)
    with pytest.raises(InvalidFlowError, match="'RemainingSteps' is not defined"):
        StateGraph(flows.WithoutItsSteps)
