"""Every start rule, by the name that is stored with its runs. `rule.py` says how to add one."""

from towpath.core.dag.rule import DagRule
from towpath.core.errors import IncompatibleFlowError
from towpath.core.events import RunStarted
from towpath.core.reader import RuleReader
from towpath.core.rule import StartRule
from towpath.core.superstep.rule import SuperstepRule

RULES: dict[str, type[StartRule]] = {
    "dag": DagRule,
    "steps": SuperstepRule,
}
"""A name here is a `Plan.rule_name`. Journals hold it, so it is never changed or used again."""


def reader_class_of(started: RunStarted) -> type[RuleReader]:
    """Return the class that interprets a stored flow, without decoding the flow's shape."""
    if (rule := RULES.get(started.rule)) is None:
        raise IncompatibleFlowError(
            f"The flow {started.flow!r} is of a kind, {started.rule!r:.40}, that this version of "
            "Towpath does not know. Upgrade Towpath to the version that began the run."
        )
    return rule.reader


def reader_of(started: RunStarted) -> RuleReader:
    """Return the reader of the stored flow that began with this event."""
    return reader_class_of(started)(started.shape.load())
