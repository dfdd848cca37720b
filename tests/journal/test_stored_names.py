"""The names and codes that journals hold never change, wherever the code behind them moves.

`formats/names.json` lists them. Add to it for a new class or event, and change nothing in it.
"""

import dataclasses
import importlib
import json
import pkgutil
from pathlib import Path

import ormsgpack
import pytest

import towpath
import towpath.langgraph
from towpath.core.dag.joins import NO_LONGER_NEEDED
from towpath.core.events import EVENT_TYPES
from towpath.core.machine import BY_CANCEL
from towpath.engine.read.events import EVENT_KINDS
from towpath.journal.codec.own_classes import name_of_own_class
from towpath.journal.codec.registry import find_class, name_of
from towpath.runtime.signals import (
    AnswerSignal,
    CancelSignal,
    ResolveSignal,
    decode_signal,
    encode_signal,
)

FIXED = json.loads((Path(__file__).parent / "formats" / "names.json").read_text())


def public_classes():
    drop_in = pkgutil.walk_packages(towpath.langgraph.__path__, "towpath.langgraph.")
    names = ["towpath", "towpath.agents", "towpath.server", "towpath.testing"]
    modules = map(importlib.import_module, [*names, *(it.name for it in drop_in)])
    members = [getattr(it, name) for it in modules for name in getattr(it, "__all__", ())]
    return {it for it in members if isinstance(it, type) and it.__module__.startswith("towpath.")}


def stored_fields(cls):
    if dataclasses.is_dataclass(cls):
        return [it.name for it in dataclasses.fields(cls)]
    return [*getattr(cls, "_fields", ())]


@pytest.mark.thorough
def test_every_public_class_has_a_fixed_name():
    unfixed = [it for it in public_classes() if name_of_own_class(it) not in FIXED["classes"]]
    assert not unfixed, "Add them to own_classes.py, and to formats/names.json."


@pytest.mark.thorough
def test_each_stored_name_leads_to_a_class_with_the_same_name_and_fields():
    assert towpath.sleep  # Importing it registers the class that it returns.
    for name, fields in FIXED["classes"].items():
        cls = find_class(name, lambda cls: True, None)
        assert name_of(cls) == name
        assert set(fields.split()) <= set(stored_fields(cls)), name
        if issubclass(cls, BaseException):  # `Failure.type` holds it.
            assert cls.__name__ == name.partition(":")[2]


def test_each_event_keeps_its_code_and_its_public_kind():
    assert {str(code): EVENT_KINDS[cls] for code, cls in EVENT_TYPES.items()} == FIXED["events"]


@pytest.mark.parametrize(
    ("signal", "stored"),
    [
        (AnswerSignal("id", b"1", "ann"), ["id", b"1", "ann"]),
        (CancelSignal("run", "ann", "why"), {"Cancel": ["run", "ann", "why"]}),
        (
            ResolveSignal("run", "key", True, b"1", "ann"),
            {"Resolve": ["run", "key", True, b"1", "ann"]},
        ),
    ],
)
def test_signals_keep_their_stored_forms(signal, stored):
    assert encode_signal(signal) == ormsgpack.packb(stored)
    assert decode_signal(ormsgpack.packb(stored)) == signal


def test_the_reasons_that_a_fork_reads_keep_their_words():
    assert (BY_CANCEL, NO_LONGER_NEEDED) == ("the run was cancelled", " no longer needs it")
