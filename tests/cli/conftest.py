import pytest
from support.processes import towpath

APP = """
from pathlib import Path
from towpath import DAG, get_runtime, retry_policy
from beside import GREETING

flow = DAG(name="greet")

@flow.task
def first(name: str = "world"):
    print("printed by a task")
    return f"{GREETING} {name}"

@flow.task(retry_policy=retry_policy(max_retries=1, base_delay=0))
def second(first, problem: str = ""):
    if problem and not Path("fixed").exists():
        raise ConnectionError(f"{problem} {get_runtime().attempt}")
    return first.upper()
"""


@pytest.fixture
def cli(tmp_path):
    """Runs the command in a folder that has `my app/app.py`."""
    (tmp_path / "my app").mkdir()
    (tmp_path / "my app/app.py").write_text(APP)
    (tmp_path / "my app/beside.py").write_text("GREETING = 'hello'")
    return lambda *arguments, **env: towpath(*arguments, cwd=tmp_path, **env)
