"""Write reference.md from the signatures and docstrings of the public names."""

import ast
import inspect
import textwrap
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path

MODULES = ["towpath", "towpath.agents", "towpath.server", "towpath.testing"]
HEAD = """# API reference

`make reference` writes this page from the code. [Public API](api.md) says what is supported, and
lists the names under `towpath.langgraph`. A method such as `arun` is the async form of the one
without the `a`.
"""
NOT_FOR_USERS_TO_MAKE = {"CompiledStateGraph", "Run", "ScheduleHandle"}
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
    """A function is given by its first overload, which has the types, with the last's docstring."""
    found = {}
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            first = found.setdefault(node.name, node)
            first.body = node.body if ast.get_docstring(node) else first.body
    return found


def definition_of(thing):
    return definitions_in(thing.__module__)[thing.__name__]


def text_of(function, module):
    """Its docstring, and what `**options: Unpack[...]` stands for."""
    parts, more = [ast.get_docstring(function)], function.args.kwarg
    if more is not None and isinstance(more.annotation, ast.Subscript):
        options = getattr(import_module(module), ast.unparse(more.annotation.slice))
        parts.append(f"Options: {', '.join(f'`{name}`' for name in options.__annotations__)}.")
    return "\n".join(filter(None, parts))


def signature(function, name, is_method):
    arguments = ast.unparse(function.args)
    if is_method:
        arguments = arguments.partition(", ")[2].removeprefix("/, ")
    is_told = function.returns is not None and function.name != "__init__"
    returns = f" -> {ast.unparse(function.returns)}" if is_told else ""
    if "property" in " ".join(map(ast.unparse, function.decorator_list)):
        return name + returns.replace(" ->", ":")
    is_async = isinstance(function, ast.AsyncFunctionDef)
    return f"{'async ' * is_async}{name}({arguments}){returns}".replace("'", '"')


def members_of(cls):
    """By name, each as its code and its docstring. A subclass's come first."""
    members = {}
    for base in (it for it in cls.__mro__ if it.__module__.startswith("towpath.")):
        own, body = {}, definition_of(base).body
        for node, after in pairwise([*body, None]):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                title = cls.__name__ if node.name == "__init__" else node.name
                node = by_name(body)[node.name]
                own[title] = signature(node, title, True), text_of(node, base.__module__)
            elif isinstance(node, ast.AnnAssign | ast.Assign):
                code = ast.unparse(node).replace("'", '"')
                text = inspect.cleandoc(after.value.value) if isinstance(after, ast.Expr) else None
                own[code.replace(":", " ").split()[0]] = code, text
        for name, (code, text) in own.items():
            first_code, first_text = members.get(name, (code, None))
            members[name] = first_code, first_text or text
    hidden = NOT_FOR_USERS_TO_MAKE | {name for name in members if name[0] == "_"}
    return {name: member for name, member in members.items() if name not in hidden}


def section(name, thing):
    if name in NOTES:
        return f"### {name}\n\n{NOTES[name]}"
    node = definition_of(thing)
    if not isinstance(node, ast.ClassDef):
        parts = [
            f"### {name}",
            f"`{signature(node, name, False)}`",
            text_of(node, thing.__module__),
        ]
        return "\n\n".join(filter(None, parts))
    parts = [f"### {name}", ast.get_docstring(node)]
    if issubclass(thing, BaseException):
        parts.append(f"Extends {', '.join(f'`{it.__name__}`' for it in thing.__bases__)}.")
        return "\n\n".join(filter(None, parts))
    items = []
    for code, text in members_of(thing).values():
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
