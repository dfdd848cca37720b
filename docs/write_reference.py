"""Write reference.md from the signatures and docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import towpath

Function = ast.FunctionDef | ast.AsyncFunctionDef

MODULES = ["towpath", "towpath.agents", "towpath.server", "towpath.testing"]
HEAD = """# API reference

`make reference` writes this page from the code. [Public API](api.md) says what is supported, and
lists the names under `towpath.langgraph`. A method such as `arun` is the async form of the one
without the `a`. What is there only so that LangGraph's programs run, such as `serde`, is left out.

| In a signature | Means |
|---|---|
| `Duration` | Seconds, a `timedelta`, or text such as `"1h 30m"` |
| `Timeout` | A `Duration`, a `TimeoutPolicy` or None |
| `Policies` | A `RetryPolicy`, a list of them, or None |
| `Names` | A name, or several |
| `AnyConfig` | A dict such as `{"configurable": {"thread_id": "1"}}`, or None |
| `Checkpointer` | A saver, None, or for a [subgraph](graphs.md#subgraphs) True or False |
| `SystemClock` | A [`Clock`](#clock), in tests |
| `NOTHING` | The argument is left out, which is not the same as None |
| `**old`, `**rest` | LangGraph's other keywords. See [moving from LangGraph](migration.md) |
"""
NOT_FOR_USERS_TO_MAKE = {"CompiledStateGraph", "Run", "ScheduleHandle"}
ONLY_FOR_LANGGRAPH = {
    "branches",
    "builder",
    "coerce",
    "input_channels",
    "interrupt_id",
    "managed",
    "patch_execution_info",
    "serde",
    "server_info",
    "stream_channels_list",
}
NOTES = {
    "END": "The target of an edge that ends a graph's branch.",
    "START": "The source of a graph's first edges.",
    "NOT_DONE": "What an effect's `reconcile` returns if the effect has not happened.",
    "IsLastStep": "Annotate a state key with it to be told whether this step is the last allowed.",
    "RemainingSteps": "Annotate a state key with it to be told how many steps are left.",
}


@cache
def definitions_in(module):
    return by_name(ast.parse(inspect.getsource(import_module(module))).body)


def by_name(body):
    """Of a function's overloads, the one that names most arguments, with the docstring of any."""
    found = {}
    for node in body:
        if isinstance(node, ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, Function) and "setter" not in decorators_of(node):
            pair = [node, found.get(node.name, node)]
            best = found[node.name] = max(pair, key=detail_of)
            best.body = next((it.body for it in pair if ast.get_docstring(it)), node.body)
    return found


def decorators_of(function):
    return " ".join(map(ast.unparse, function.decorator_list))


def detail_of(function):
    arguments = function.args
    has_options = isinstance(getattr(arguments.kwarg, "annotation", None), ast.Subscript)
    return has_options, len([*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs])


def as_code(node, module):
    """With the values of private constants, and without what only steers a dataclass."""

    def value_of(name):
        value = getattr(import_module(module), name[0], None)
        return repr(value) if type(value) in (int, float) else name[0]

    code = re.sub(r"\b[A-Z]+_[A-Z_]+\b", value_of, ast.unparse(node))
    return re.sub(r" = field\(.*", "", code).replace("'", '"')


def definition_of(thing):
    return definitions_in(thing.__module__)[thing.__name__]


def text_of(function, module):
    """Its docstring, and what `**options: Unpack[...]` stands for."""
    parts, more = [ast.get_docstring(function)], function.args.kwarg
    if more is not None and isinstance(more.annotation, ast.Subscript):
        options = getattr(import_module(module), ast.unparse(more.annotation.slice))
        parts.append(f"Options: {', '.join(f'`{name}`' for name in options.__annotations__)}.")
    return "\n".join(filter(None, parts))


def signature(function, name, module, is_method):
    arguments = as_code(function.args, module)
    if is_method:
        arguments = arguments.partition(", ")[2].removeprefix("/, ")
    is_told = function.returns is not None and function.name != "__init__"
    returns = f" -> {ast.unparse(function.returns)}" if is_told else ""
    if "property" in decorators_of(function):
        return name + returns.replace(" ->", ":")
    is_async = isinstance(function, ast.AsyncFunctionDef)
    return f"{'async ' * is_async}{name}({arguments}){returns}".replace("'", '"')


def own_members(cls, title):
    """Each as its name, its code and its docstring."""
    body, module = definition_of(cls).body, cls.__module__
    functions = by_name(body)
    for node, after in pairwise([*body, *getattr(functions.get("__init__"), "body", ()), None]):
        if isinstance(node, Function):
            name, node = title if node.name == "__init__" else node.name, functions[node.name]
            yield name, signature(node, name, module, True), text_of(node, module)
        elif isinstance(node, ast.ClassDef):
            yield node.name, node.name, ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            code, text = (
                as_code(node, module),
                getattr(getattr(after, "value", None), "value", None),
            )
            if node not in body:
                code = code.partition(" = ")[0].removeprefix("self.")
            is_told = isinstance(after, ast.Expr) and isinstance(text, str)
            if (node in body or ast.unparse(node).startswith("self.")) and "self." not in code:
                yield re.split(r"\W", code)[0], code, inspect.cleandoc(text) if is_told else None


def members_of(cls, left_out):
    members = {}
    for base in cls.__mro__:
        if base.__module__.startswith("towpath.") and base not in left_out:
            for name, code, text in own_members(base, cls.__name__):
                first_code, first_text = members.get(name, (code, None))
                members[name] = first_code, first_text or text
    hidden = NOT_FOR_USERS_TO_MAKE | ONLY_FOR_LANGGRAPH
    return [it for name, it in members.items() if name not in hidden and name[0] != "_"]


def section(name, thing):
    if name in NOTES:
        return f"### {name}\n\n{NOTES[name]}"
    node = definition_of(thing)
    if not isinstance(node, ast.ClassDef):
        parts = [
            f"### {name}",
            f"`{signature(node, name, thing.__module__, False)}`",
            text_of(node, thing.__module__),
        ]
        return "\n\n".join(filter(None, parts))
    parts = [f"### {name}", ast.get_docstring(node)]
    is_error = issubclass(thing, BaseException)
    bases = [it for it in thing.__bases__ if is_error or it.__name__ in towpath.__all__]
    if bases:
        parts.append(f"Extends {', '.join(f'`{it.__name__}`' for it in bases)}.")
    items = []
    for code, text in members_of(thing, [it for base in bases for it in base.__mro__]):
        items.append(f"- `{code}`" + (f"\\\n{textwrap.indent(text, '  ')}" if text else ""))
    return "\n\n".join(filter(None, [*parts, "\n".join(items)]))


def page():
    parts = [HEAD.rstrip()]
    for module in map(import_module, MODULES):
        parts.append(f"## {module.__name__}")
        things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        is_error = {
            name for name, it in things.items() if BaseException in getattr(it, "__mro__", ())
        }
        parts += [section(name, it) for name, it in things.items() if name not in is_error]
        if is_error:
            parts += ["## Errors", *(section(n, it) for n, it in things.items() if n in is_error)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page())
