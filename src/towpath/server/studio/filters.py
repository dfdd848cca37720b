"""What the forms that filter a list have in common."""

from typing import Any

from pydantic import BaseModel, model_validator


class FormFilters(BaseModel):
    """A base class for filters that come from a form, which sends its empty fields too."""

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {
            key: it.strip() if key == "search" else it
            for key, it in given.items()
            if str(it).strip()
        }
