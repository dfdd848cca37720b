from pathlib import Path

import pytest

from towpath import DAG, Limits, Task, TowpathError
from towpath.cli.inputs import read_input


def task(code: str = "", out: "Path | None" = None, n: int = 0, on: bool = False, any=None):
    pass


PLAN = DAG([Task("task", task)], limits=Limits(value_bytes=100_000))._plan


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("any=3", 3),
        ('any={"a": [1.5, null]}', {"a": [1.5, None]}),
        ("any=a=b", "a=b"),
        ("any=NaN", "NaN"),
        ("any=", ""),
        ("code=1.10", "1.10"),
        ('code="quoted"', '"quoted"'),
        ("out=2026", Path("2026")),
        ("n=007", 7),
        ("on=False", False),
    ],
)
def test_set(setting, value):
    [read] = read_input(PLAN, None, [setting]).values()
    assert (read, type(read)) == (value, type(value))


FILES = {
    "in.json": '{\n"code": "NO", "out": "é", "on": true, "n": "3", "any": [1]}',
    "in.YAML": "# A comment\ncode: NO\n\nout: é\non: yes\nn: 3\nany:\n  - 1\n",
    "in.toml": 'code = "NO"\nout = "é"\non = true\nn = 3\nany = [1]\n',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_files_however_they_were_saved(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    values = read_input(PLAN, str(tmp_path / name), ["any=2"])
    assert values == {"code": "NO", "out": Path("é"), "on": True, "n": 3, "any": 2}


BOMB = "any:\n- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("in.json", '{"n": 1,}', "line 1"),
        ("in.json", '{"n": 1, "n": 2}', "'n' stands twice"),
        ("in.json", "[1]", "holds a list"),
        ("in.json", '{"n": "many"}', "'n' must be a whole number"),
        ("in.json", " " * 100_001, "value_bytes"),
        ("in.yaml", "n: 1\nn: 2", "again on line 2"),
        ("in.yaml", "n: 1\n\tany: 2", "line 2"),
        ("in.yaml", "any: !!python/name:os.getcwd", "constructor"),
        ("in.yaml", BOMB, "aliases expand"),
        ("in.yaml", "any: &a [*a]", "nested too deep"),
        ("in.toml", "n = ", "Invalid value"),
        ("in.txt", "", "'.json'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(TowpathError, match=message):
        read_input(PLAN, str(tmp_path / name), [])


def test_json_that_is_too_deep_for_any_stack_names_the_cause(tmp_path):
    (tmp_path / "in.json").write_text("[" * 5_000_000)
    with pytest.raises(TowpathError, match="nested too deep"):
        read_input(DAG()._plan, str(tmp_path / "in.json"), [])
