"""From APP (`file.py`, `file.py:name` or `module:name`) to a flow."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections import Counter
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from towpath.common.text import did_you_mean, listing
from towpath.core.errors import InvalidInputError
from towpath.engine.schedules.schedule import Schedule
from towpath.flow import Flow, plan_of
from towpath.journal.codec.module_names import APP_PREFIX
from towpath.telemetry.logs import keep_info_of

_USUAL_NAMES = ("flow", "app", "graph")
_PORT = "Change `from langgraph` to `from towpath.langgraph`."


def load_app(app: str) -> tuple[list[Flow], list[Schedule]]:
    """All its flows and schedules or, if it names a flow, that one and its schedules."""
    source, members, flows = _load(app)
    return _flows_and_schedules(members, flows, is_named=source != app)


def _flows_and_schedules(
    members: dict[str, object], flows: dict[str, Flow], *, is_named: bool
) -> tuple[list[Flow], list[Schedule]]:
    lists = (it if isinstance(it, list | tuple) else [it] for it in members.values())
    schedules = list(dict.fromkeys(it for each in lists for it in each if isinstance(it, Schedule)))
    schedules = [it for it in schedules if not is_named or it.flow in flows.values()]
    names = Counter(it.name or plan_of(it.flow).name for it in schedules)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InvalidInputError(f"Two schedules are called {listing(twice)}. Give each a name=...")
    return list(dict.fromkeys([*flows.values(), *(it.flow for it in schedules)])), schedules


def load_flow(app: str, wanted: str | None = None, version: str | None = None) -> Flow:
    """`wanted` and `version` are those of the flow that a run was begun with."""
    source, _, flows = _load(app)
    matching = {name: flow for name, flow in flows.items() if wanted in (None, plan_of(flow).name)}
    if not matching:
        raise InvalidInputError(
            f"The run is of the flow {wanted!r}, and {app} has only "
            f"{listing(plan_of(it).name for it in flows.values())}. Name the file that began it."
        )
    exact = {name: it for name, it in matching.items() if wanted and plan_of(it).version == version}
    return _only_one(source, exact or matching)


def load_to_check(app: str) -> tuple[list[Flow], list[Flow]]:
    """Return the flows that APP means, and those that would carry its runs on.

    The first are all of the file's flows if none stands out. The second are those that a worker
    takes, and for a named flow also its other versions in the file.
    """
    source, members, flows = _load(app)
    one = _usual_one(flows)
    meant = list(dict.fromkeys(flows.values())) if one is None else [one]
    served, _ = _flows_and_schedules(members, flows, is_named=source != app)
    names = {plan_of(it).name for it in meant}
    versions = [it for it in members.values() if isinstance(it, Flow) and plan_of(it).name in names]
    return meant, [*(it for it in (*versions, *served) if it not in meant), *meant]


def _load(app: str) -> tuple[str, dict[str, object], dict[str, Flow]]:
    source, _, variable = app.rpartition(":")
    if not source or not variable.isidentifier():
        source, variable = app, ""
    members = vars(_import(source))
    keep_info_of(os.path.dirname(members.get("__file__") or "") + os.sep)
    flows = {name: value for name, value in members.items() if isinstance(value, Flow)}
    if variable:
        if variable not in flows:
            raise InvalidInputError(_not_a_flow(source, variable, members, flows))
        flows = {variable: flows[variable]}
    if not flows:
        for name in (name for name, it in members.items() if _is_nearly_a_flow(it)):
            raise InvalidInputError(_not_a_flow(source, name, members, flows))
        raise InvalidInputError(
            f"{source} has no flow. Assign a DAG, or a compiled graph, to a name at its top level."
        )
    return source, members, flows


def _usual_one(flows: dict[str, Flow]) -> Flow | None:
    usual = [flows[name] for name in _USUAL_NAMES if name in flows]
    return next((it.pop() for it in (set(flows.values()), set(usual)) if len(it) == 1), None)


def _only_one(source: str, flows: dict[str, Flow]) -> Flow:
    if (flow := _usual_one(flows)) is not None:
        return flow
    raise InvalidInputError(
        f"{source} has several flows: {listing(flows)}. Name one, as in {source}:{[*flows][-1]}."
    )


def _not_a_flow(source: str, name: str, members: dict[str, object], flows: dict[str, Flow]) -> str:
    if name not in members:
        known = f" Its flows are {listing(flows)}." if flows else ""
        return f"{source} has no {name!r}.{did_you_mean(name, flows) or known}"
    value = members[name]
    fix = "Call .compile() on it." if _is_nearly_a_flow(value) else "Name a DAG or a graph."
    fix = _PORT if type(value).__module__.startswith("langgraph.") else fix
    return f"{name!r} in {source} is a {type(value).__name__}, not a flow. {fix}"


def _is_nearly_a_flow(value: object) -> bool:
    """A graph that is not compiled, or one of LangGraph's own."""
    return any(cls.__name__ in ("StateGraph", "Pregel") for cls in type(value).__mro__)


def _import(source: str) -> ModuleType:
    path = Path(source).expanduser()
    is_module = all(map(str.isidentifier, source.split("."))) and path.suffix.lower() != ".py"
    if not is_module and os.path.isdir(path):
        inside = listing(sorted(str(file) for file in path.glob("*.py")))
        fix = f"Name a file in it: {inside}." if inside else "APP is a Python file or a module."
        raise InvalidInputError(f"{source} is a folder. {fix}")
    if not is_module and not os.path.isfile(path):
        beside = (str(file) for file in path.parent.glob("*.py"))
        close = did_you_mean(source, beside) if os.path.isdir(path.parent) else ""
        raise InvalidInputError(
            f"There is no file {source}.{close or ' APP is file.py, file.py:name or module:name.'}"
        )
    if not is_module and path.suffix.lower() != ".py":
        raise InvalidInputError(f"{source} is not a Python file. APP's name ends in .py.")
    folder = Path.cwd() if is_module else _top_package(path.resolve()) or path.resolve().parent
    sys.path.insert(0, os.getcwd() if is_module else str(path.resolve().parent))
    try:
        return importlib.import_module(source) if is_module else _import_file(path.resolve())
    except SystemExit:
        raise InvalidInputError(
            f"{source} exits when it is imported. Put its script part under "
            '`if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        is_unported = isinstance(error, ModuleNotFoundError) and error.name == "langgraph"
        fix = f". {_PORT}" if is_unported else ""
        if not is_module and isinstance(error, ImportError) and "relative import" in str(error):
            fix = (
                ". Put an __init__.py in each folder from its package down to the file, or give "
                "APP as package.module:name."
            )
        raise InvalidInputError(f"Cannot load {source}: {_located(error, folder)}{fix}") from None


def _import_file(path: Path) -> ModuleType:
    """Import a file under its real name, so that its classes are those of a program that does."""
    if (top := _top_package(path)) is None:
        sys.path.append(os.getcwd())  # Its folder may be a package with no __init__.py.
        return _execute(path, APP_PREFIX + path.stem if path.stem in sys.modules else path.stem)
    # The files beside it come first, unless one of them would hide the package itself.
    hides_package = importlib.machinery.PathFinder.find_spec(top.name, [str(path.parent)])
    sys.path.insert(0 if hides_package else 1, str(top.parent))
    package = importlib.import_module(".".join(path.parent.relative_to(top.parent).parts))
    if path.stem == "__init__":
        return package
    name = f"{package.__name__}.{path.stem}"
    if name not in sys.modules:  # The package may have imported it.
        module = _execute(path, name)
        vars(package).setdefault(path.stem, module)
    return sys.modules[name]


def _top_package(path: Path) -> Path | None:
    """Return the outermost package around a file, unless a loaded module has taken its name."""
    packages = [*takewhile(_is_package, path.parents)]
    if not packages or "." in path.stem:
        return None
    top = packages[-1]
    if top.name in sys.modules:
        own = getattr(sys.modules[top.name], "__path__", ())
        return top if any(Path(it).resolve() == top for it in own) else None
    return top


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and os.path.isfile(folder / "__init__.py")


def _execute(path: Path, name: str) -> ModuleType:
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)  # A file beside it may import it by that name.
    loader.exec_module(module)
    return module


def _located(error: Exception, folder: Path) -> str:
    """The error, and the last line under the APP's own folder that led to it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.startswith(f"{folder}{os.sep}")
        and not frame.filename.startswith((sys.prefix + os.sep, str(Path(__file__).parents[1])))
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{'' if isinstance(error, SyntaxError) else place}"
