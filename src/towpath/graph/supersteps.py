"""The one way by which the graph's code gets at the rule that runs it."""

from towpath.core.superstep.rule import SuperstepRule
from towpath.runtime.context import FlowContext


def rule_of(flow: FlowContext) -> SuperstepRule:
    """Return the start rule of a flow that is known to be a state graph."""
    rule = flow.machine.rule
    assert isinstance(rule, SuperstepRule)
    return rule
