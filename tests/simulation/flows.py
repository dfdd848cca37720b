"""Random DAGs and graphs. A task's value depends only on its name and on what it is given."""

import operator
from typing import Annotated, TypedDict

from towpath import DAG, START, Budget, StateGraph, Task, retry_policy

TIMEOUT = 10


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]


class Flows:
    """`work(needs)` gives the body of a task: its effects, questions and faults."""

    def __init__(self, chance, work):
        self._chance = chance
        self._work = work
        self.has_race = False

    def any(self, prefix="", depth=0):
        options = {"budget": Budget(retries=3)} if self._one_in(8) else {}
        return self._chance.choice([self._dag, self._graph])(prefix, depth, options)

    def _one_in(self, many):
        return self._chance.randrange(many) == 0

    def _options(self):
        options = {
            "retry_policy": retry_policy(
                self._chance.randrange(4),
                base_delay=self._chance.choice([1, 1, 100]),
                max_delay=200,
            )
        }
        return options | {"timeout": TIMEOUT} if self._one_in(2) else options

    def _names(self, prefix, depth):
        return [
            f"{prefix}{letter}" for letter in "abcde"[: self._chance.randint(1, 3 if depth else 5)]
        ]

    def _dag(self, prefix, depth, flow_options):
        tasks = []
        for name in self._names(prefix, depth):
            needs = [task.name for task in tasks if self._one_in(2)]
            join = self._chance.choice([None, None, None, "always", "any"]) if needs else None
            self.has_race |= join == "any"
            options = self._options() | {"join": join, "optional": self._one_in(8)}
            if depth < 2 and self._one_in(6):
                tasks.append(Task(name, self.any(f"{name}_", depth + 1), after=needs, **options))
                continue
            body = self._dag_body(name, needs if join is None else [])
            if self._one_in(5):
                options["fallback"] = self._dag_body(name, [])
            if needs and join is None and tasks[0].name in needs and self._one_in(3):
                tasks.append(Task(f"{name}_items", lambda: [0, 1]))
                options["for_each"] = f"{name}_items"
            tasks.append(Task(name, body, depends_on=needs, **options))
        return DAG(tasks, max_concurrency=self._chance.choice([1, 2, 32]), **flow_options)

    def _dag_body(self, name, needs):
        work = self._work(needs)
        return lambda *results: work() or (name, *results)

    def _graph(self, prefix, depth, flow_options):
        builder, earlier = StateGraph(State), [START]
        for name in self._names(prefix, depth):
            source, options = self._chance.choice(earlier), self._options()
            body = self._node_body(name, [] if source == START else [source])
            if depth < 2 and self._one_in(6):
                inner = self.any(f"{name}_", depth + 1)
                body = inner if isinstance(inner, DAG) else _calling(inner)
            if self._one_in(5):
                options["fallback"] = self._node_body(name, [])
            if self._one_in(6):
                options["error_handler"] = self._node_body(f"handler of {name}", [])
            builder.add_node(name, body, **options).add_edge(source, name)
            if self._one_in(4):
                builder.add_node(f"{name}_catch", self._node_body(f"{name}_catch", []))
                on = self._chance.choice([Exception, "timeout", "cancelled", "cancelled"])
                builder.add_error_edge(name, f"{name}_catch", on=on)
            earlier.append(name)
        return builder.compile(**flow_options)

    def _node_body(self, name, needs):
        work = self._work(needs)
        return lambda state: work() or {"log": [(name, len(state["log"]))]}


def _calling(graph):
    return lambda state: graph.invoke({})
