"""Cron lines as people type them."""

import pytest

from towpath import DAG, Engine, InvalidInputError, TowpathWarning
from towpath.testing import Clock


def times(when, count=40):
    engine = Engine(":memory:", clock=Clock("2026-01-01"))
    return engine.schedule(DAG(), when, tz="Europe/Oslo").next_times(count)


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("0 9 * * FRI-MON", "0 9 * * 5,6,0,1"),
        ("0 9 * * sat-sun", "0 9 * * 6,0"),
        ("0 9 * * FRI-TUE/2", "0 9 * * 5,0,2"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        *((f"0 9 * * {it}", "0 9 * * *") for it in ("MON-SUN", "0-7", "1-0", "Sun-Sat", "?")),
        ("0 9 * * Monday–Wednesday", "0 9 * * 1-3"),
        ("0 9 * * Mon - Wed", "0 9 * * 1-3"),
        ("0 9 * * tues, thurs", "0 9 * * 2,4"),
        ("0 9 ? * friday#2", "0 9 * * 5#2"),
        ("0 22-2 * * *", "0 22,23,0,1,2 * * *"),
        ("0 12,21-3/3 * * *", "0 12,21,0,3 * * *"),
        ("58-1 0 * * *", "58,59,0,1 0 * * *"),
        ("0 0 30-2 * *", "0 0 30,31,1,2 * *"),
        ("0 0 L November-feb *", "0 0 L 11,12,1,2 *"),
        ("0 0 1 june,July,Sept *", "0 0 1 6,7,9 *"),
        ("@MIDNIGHT", "0 0 * * *"),
    ],
)
def test_a_line_means_what_it_says(typed, plain):
    assert times(typed) == times(plain)


@pytest.mark.parametrize(
    ("when", "problem"),
    [
        ("0 18-24 * * *", "bad hour '18-24': use 0 to 23, with 0 for midnight"),
        ("0 25-2 * * *", "bad hour '25-2'"),
        ("0 22-2/0 * * *", "bad hour"),
        ("0 0 5-0 * *", "bad day-of-month"),
        ("0 0 * MON *", "bad month 'MON'"),
        ("0 0 * * 8-1", "bad day-of-week"),
        ("0 0 * * MONKEY", "SUN to SAT"),
        ("0 0 31 APR *", "never comes"),
        ("0 0 9 * * MON", "no field for seconds"),
        ("@reboot", "five cron fields"),
    ],
)
def test_any_other_is_refused_with_the_field_that_is_wrong(when, problem):
    with pytest.raises(InvalidInputError, match=problem):
        times(when)


def test_a_step_that_is_longer_than_its_field_is_pointed_out():
    with pytest.warns(TowpathWarning, match='"90m"'):
        assert times("*/90 * * * *") == times("0 * * * *")
