"""An agent's typed final answer: asking for it, reading it, and asking for a repair."""

import json
import re
from contextlib import suppress
from typing import Any

import pydantic
from pydantic_core import SchemaError

from towpath.agents import chat
from towpath.core.errors import IncompleteError, InvalidFlowError
from towpath.core.inputs.refusals import problems_in
from towpath.core.superstep.commands import Command

_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)


class AnswerCheck:
    """The node that reads the model's last reply as the answer, or asks the model to repair it.

    It is apart from the model's node, so that a reply is recorded even if it is refused.
    """

    def __init__(self, answer_type: Any, max_repairs: int, model_node: str) -> None:
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(answer_type)
            self._schema = json.dumps(self._adapter.json_schema(), ensure_ascii=False)
        except (pydantic.PydanticUserError, SchemaError, TypeError, KeyError) as error:
            raise InvalidFlowError(
                f"answer_type must be a type that pydantic can check, not {answer_type!r:.60}: "
                f"{str(error).partition('. ')[0]}."
            ) from error
        self._max_repairs = max_repairs
        self._model_node = model_node

    @property
    def instructions(self) -> str:
        return f"Give your final answer as JSON alone, which fits this JSON Schema:\n{self._schema}"

    def __call__(self, state: dict[str, Any]) -> Any:
        try:
            return {"answer": self._read(chat.text_of(state["messages"][-1]))}
        except pydantic.ValidationError as error:
            problems = problems_in(error)
        if state["agent_repairs"] >= self._max_repairs:
            raise IncompleteError(
                "The model's answer does not fit answer_type after "
                f"max_repairs={self._max_repairs}: {problems}."
            )
        request = f"That answer does not fit: {problems}. Give it again, as JSON alone."
        update = {"messages": [("user", request)], "agent_repairs": state["agent_repairs"] + 1}
        return Command(update=update, goto=self._model_node)

    def _read(self, text: str) -> Any:
        try:
            return self._adapter.validate_json(text)
        except pydantic.ValidationError:
            with suppress(pydantic.ValidationError):  # Text needs no quotes.
                return self._adapter.validate_python(text.strip(), strict=True)
            if (fenced := _FENCED.search(text)) is None:
                raise
        return self._adapter.validate_json(fenced[1])
