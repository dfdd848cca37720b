"""`interrupt`: how a task asks a person."""

from typing import Any, TypeVar, overload

from towpath.core.commands import Interrupt
from towpath.core.errors import GraphInterrupt
from towpath.execution.attempt import running_attempt
from towpath.journal.steps import question_id

T = TypeVar("T")


@overload
def interrupt(value: Any, *, response_schema: type[T]) -> T: ...


@overload
def interrupt(value: Any, *, response_schema: Any = None) -> Any: ...


def interrupt(value: Any, *, response_schema: Any = None) -> Any:
    """Pause the task until `value` has been answered, and give the answer.

    The task then runs again from its first line, and its questions are matched with their answers
    by their order. `response_schema` is a type that pydantic checks the answer against, or a JSON
    Schema, which only describes it.
    """
    attempt = running_attempt("interrupt()")
    desk = attempt.execution.desk
    id = question_id(attempt.id, attempt.number_call("question"))
    is_type = response_schema is not None and not isinstance(response_schema, dict)
    adapter = _adapter(response_schema) if is_type else None
    if (answer := desk.answer_to(id, attempt.path)) is not None:
        given = answer.load()
        try:
            return given if adapter is None else adapter.validate_python(given)
        except ValueError as error:
            desk.refuse(id, error, _reason(error))
    schema = response_schema if adapter is None else adapter.json_schema()
    content = desk.keep((value, schema, is_type), f"the question of task {attempt.path!r}")
    attempt.ask([(id, attempt.path, content)])
    raise GraphInterrupt([Interrupt(value, id, schema)])


def _adapter(kind: Any) -> Any:
    try:
        from pydantic import TypeAdapter
    except ImportError as error:
        raise ImportError(
            "A type as response_schema is checked by pydantic: run `pip install pydantic`."
        ) from error
    return TypeAdapter(kind)


def _reason(error: Any) -> str:
    problems = ((".".join(map(str, it["loc"])), it["msg"]) for it in error.errors())
    text = "; ".join(f"{place}: {message}" if place else message for place, message in problems)
    return text.encode(errors="backslashreplace").decode()
