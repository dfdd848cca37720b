"""Where a router or a `Command` can lead, as far as the function's own source says."""

import ast
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, product
from typing import Any, NamedTuple

from towpath.graph.nodes.callables import function_in

_MOST_WAYS = 64
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class SendTo(NamedTuple):
    node: Any


Way = frozenset[Any] | None
"""The choices that are made together, or None where the code computes them."""


def router_ways(function: Any) -> list[Way]:
    ways: list[Way] = []
    for reader in _readers(function):
        tree = reader.tree
        returns = (it.value for it in _own_nodes(tree) if isinstance(it, ast.Return))
        for value in [tree.body] if isinstance(tree, ast.Lambda) else returns:
            ways += reader.ways(value)
    return ways or [None]


def goto_ways(function: Any, to_parent: bool = False, depth: int = 2) -> list[Way]:
    """Empty if it makes no `Command` with a goto, and returns the result of no helper that does."""
    ways: list[Way] = []
    for reader in _readers(function):
        for node in ast.walk(reader.tree):
            keywords = {it.arg: it.value for it in node.keywords} if type(node) is ast.Call else {}
            if "goto" in keywords and ("graph" in keywords) == to_parent:
                ways += reader.ways(keywords["goto"])
            result = node.value if isinstance(node, ast.Return) else None
            result = result.value if isinstance(result, ast.Await) else result
            if depth and isinstance(result, ast.Call):
                ways += goto_ways(reader.value_of(result.func), to_parent, depth - 1)
    return ways


class _Reader:
    def __init__(self, tree: ast.AST, function: Any) -> None:
        self.tree = tree
        outer = inspect.getclosurevars(function)
        self._known = {**function.__globals__, **outer.nonlocals}
        self._locals = set(function.__code__.co_varnames + function.__code__.co_cellvars)

    def ways(self, node: ast.AST | None, depth: int = 0) -> list[Way]:
        match node:
            case _ if depth > 8:
                return [None]
            case ast.Constant(value):
                return [frozenset([value])]
            case ast.IfExp(_, body, orelse):
                return self.ways(body, depth + 1) + self.ways(orelse, depth + 1)
            case ast.List(items) | ast.Tuple(items):
                each = (self.ways(item, depth + 1) for item in items)
                return [_together(ways) for ways in islice(product(*each), _MOST_WAYS)]
            case ast.ListComp(item):
                return self.ways(item, depth + 1)
            case ast.Call(ast.Name("Send") | ast.Attribute(_, "Send"), [target, *_]):
                return [it and frozenset(map(SendTo, it)) for it in self.ways(target, depth + 1)]
            case ast.Name(name) if name in self._locals:
                return self._assigned(name, depth)
            case ast.Name() | ast.Attribute() if isinstance(value := self.value_of(node), str):
                return [frozenset([value])]
        return [None]

    def _assigned(self, name: str, depth: int) -> list[Way]:
        """A variable that is only ever given whole values may hold any of them."""
        nodes = list(_own_nodes(self.tree))
        values = [
            it.value for it in nodes if isinstance(it, ast.Assign) and _is(it.targets[0], name)
        ]
        stores = sum(_is(it, name) and isinstance(getattr(it, "ctx", 0), ast.Store) for it in nodes)
        is_changed = any(isinstance(it, ast.Attribute) and _is(it.value, name) for it in nodes)
        ways = [way for value in values for way in self.ways(value, depth + 1)]
        return ways if ways and stores == len(values) and not is_changed else [*ways, None]

    def value_of(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            owner = self.value_of(node.value)
            is_fixed = inspect.isclass(owner) or inspect.ismodule(owner)
            return getattr(owner, node.attr, None) if is_fixed else None
        is_outer = isinstance(node, ast.Name) and node.id not in self._locals
        return self._known.get(getattr(node, "id", "")) if is_outer else None


def _readers(action: Any) -> list[_Reader]:
    """None where there is no source, or where several lambdas share a line."""
    function = function_in(getattr(action, "func", action))  # A RunnableLambda has `func`.
    if not inspect.isfunction(function):
        return []
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    trees = _functions_in(source).get(code.co_firstlineno, [])
    trees = [tree for tree in trees if getattr(tree, "name", "<lambda>") == code.co_name]
    try:
        return [_Reader(trees[0], function)] if len(trees) == 1 else []
    except ValueError:  # It refers to a variable that has no value yet.
        return []


@lru_cache(maxsize=16)
def _functions_in(source: str) -> dict[int, list[ast.AST]]:
    """By their first lines, which are their decorators' if they have any."""
    found: dict[int, list[ast.AST]] = {}
    try:
        module = ast.parse(source)
    except SyntaxError:  # A notebook's cell may hold more than Python.
        return found
    for node in ast.walk(module):
        if isinstance(node, _FUNCTIONS):
            first = min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _own_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(tree):
        if not isinstance(child, _FUNCTIONS):
            yield child
            yield from _own_nodes(child)


def _is(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _together(ways: tuple[Way, ...]) -> Way:
    return None if None in ways else frozenset().union(*filter(None, ways))
