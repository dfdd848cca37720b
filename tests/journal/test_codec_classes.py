import sys
from collections import deque, namedtuple
from dataclasses import dataclass, make_dataclass

import pytest

from towpath import Limits, SerializationError
from towpath.journal.codec.encoding import Codec


@dataclass
class Order:
    total: int


@dataclass
class Backlog(deque):
    owner: str


def stored(value, portable=True):
    return Codec(Limits(), portable=portable).store(value, "it")


def test_equal_sets_have_equal_bytes():
    assert list({0, 8}) != list({8, 0})
    assert stored({0, 8}).data == stored({8, 0}).data


@pytest.mark.parametrize("value", [Backlog("ada"), namedtuple("Order", "total")(1)])
def test_what_looks_like_another_class_does_not_come_back_as_that(value):
    back = stored(value).load()
    assert (type(back), back) == (type(value), value)


def test_local_classes_of_one_name_stay_apart():
    values = [namedtuple("Row", "n")(n) for n in (1, 2)]
    assert list(map(type, stored(values, portable=False).load())) == list(map(type, values))


def test_a_renamed_field_is_not_read_as_a_broken_object(monkeypatch):
    old = stored(Order(1))
    monkeypatch.setattr(sys.modules[__name__], "Order", make_dataclass("Order", ["amount"]))
    with pytest.raises(SerializationError, match="before the class had 'amount'"):
        old.load()
