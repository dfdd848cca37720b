import pytest
from support.tasks import arguments, returning

from towpath import DAG, InvalidFlowError, InvalidInputError, Task


def guarded(when):
    save = Task("save", lambda rows, dry=False: rows, depends_on="read", when=when)
    return DAG([Task("read", returning([1])), Task("other", lambda limit=0: 0), save])


@pytest.mark.parametrize(
    ("when", "runs"),
    [
        (lambda dry: not dry, True),
        (lambda dry=True: dry, False),
        (lambda limit, read: len(read) > limit, False),
        (lambda dry, rows: rows == [1], True),
        (lambda anything: anything == [1], True),
    ],
)
def test_a_condition_gets_what_its_parameters_name(when, runs):
    assert ("save" in guarded(when).invoke({"dry": False, "limit": 5})) is runs


@pytest.mark.parametrize("when", [lambda other: other, lambda a, b: a])
def test_a_condition_never_gets_something_else(when):
    with pytest.raises(InvalidFlowError, match="`when` of task 'save'"):
        guarded(when)


def test_a_parameter_that_names_one_task_does_not_get_another():
    flow = DAG([Task("setup", arguments), Task("read", arguments)])
    flow.task(lambda read: read, name="save", depends_on="setup")
    with pytest.raises(InvalidFlowError, match=r"after=\['setup'\]"):
        flow.invoke()


def test_every_missing_input_is_named():
    with pytest.raises(InvalidInputError, match=r"'x' is missing.*Also missing: 'y', 'z'"):
        DAG([Task("a", lambda x, y, z: 0)]).invoke()


def test_a_condition_may_take_any_keywords(invoke):
    second = Task("b", lambda a: 2, depends_on=["a"], when=lambda a, **rest: a == 1)
    assert invoke(DAG([Task("a", lambda: 1), second])) == {"a": 1, "b": 2}
