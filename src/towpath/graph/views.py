"""The state as one node or router is given it."""

from typing import Any

from towpath.core.commands import NOTHING, ROOT_KEY
from towpath.core.step_plan import StepPlan
from towpath.core.step_rule import StepRule
from towpath.core.values import shallow_copy
from towpath.execution.copies import Lent, lend
from towpath.execution.execution import Execution
from towpath.graph.schema import Schema


class View:
    def __init__(self, schema: Schema, plan: StepPlan) -> None:
        self._schema = schema
        self._class = schema.instance_class
        self.is_whole = not (self._class or schema.managed or schema.is_one_value) and [
            *schema.channels
        ] == [*plan.channels]
        """It is a plain dict of every key."""

    def of(self, state: dict[str, Any], execution: Execution) -> tuple[Any, Lent]:
        if self.is_whole:
            return lend(state)
        schema = self._schema
        if schema.is_one_value:
            values, lent = lend({ROOT_KEY: state.get(ROOT_KEY)})
            return values[ROOT_KEY], lent
        values, lent = lend({key: state[key] for key in schema.channels if key in state})
        if schema.managed:
            rule = execution.machine.rule
            assert isinstance(rule, StepRule)
            left = rule.last_step - rule.step - 1
            values |= {key: it.of_steps_left(left) for key, it in schema.managed.items()}
        return values if self._class is None else self._class(**values), lent

    def for_task(self, input: tuple[Any, ...], execution: Execution) -> tuple[Any, Lent]:
        """A Send's argument takes the place of the state."""
        state, argument, _ = input
        if argument is NOTHING:
            return self.of(state, execution)
        return lend(argument) if type(argument) is dict else (shallow_copy(argument), [])
