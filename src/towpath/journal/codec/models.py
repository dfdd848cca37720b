"""The form for pydantic 2 models, generic ones included."""

from collections.abc import Callable
from typing import Any

from towpath.common.imports import if_imported
from towpath.journal.codec.attributes import attribute_reader, set_attributes
from towpath.journal.codec.form import Fixed, Form
from towpath.journal.codec.records import lacks_field
from towpath.journal.codec.registry import find_class, is_registered
from towpath.journal.codec.type_arguments import describe_arguments, with_arguments

_OWN_SLOTS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


def is_model(cls: type) -> bool:
    """Return whether the class is a model of pydantic 2, without importing pydantic."""
    is_version_2 = hasattr(cls, "__pydantic_fields__")
    return is_version_2 and issubclass(cls, if_imported("pydantic.main", "BaseModel") or ())


def model_form(cls: Any, name_of: Callable[[type], str]) -> Form:
    """Return the form for a model. `Page[Item]`, which is made on use, is named by its parts."""
    arguments = None if is_registered(cls) else describe_arguments(cls, name_of)
    name = name_of(cls if arguments is None else cls.__pydantic_generic_metadata__["origin"])
    if_generic = () if arguments is None else (arguments,)
    attributes = attribute_reader(cls, managed=_OWN_SLOTS)

    def split(model: Any) -> tuple[Any, ...]:
        extra = getattr(model, "__pydantic_extra__", None)
        private = getattr(model, "__pydantic_private__", None)
        # A model's class fixes its keys, and the sorted names are nobody else's to change.
        given = Fixed(sorted(model.__pydantic_fields_set__))
        return name, Fixed(attributes(model)), given, extra, private, *if_generic

    # Validating an assignment gives the model a new __dict__.
    opaque = attributes is not vars or bool(cls.model_config.get("validate_assignment"))
    return Form("pydantic", split, join_model, opaque)


def join_model(
    name: str,
    attributes: dict[str, Any],
    fields_set: list[str],
    extra: Any,
    private: Any,
    arguments: str | None = None,
) -> Any:
    """Rebuild a model without validating it. A field that is new gets its default."""
    content = attributes | (extra or {})
    cls = find_class(name, is_model, content)
    if arguments is not None:
        cls = with_arguments(cls, arguments, content)
    for key, field in cls.__pydantic_fields__.items():
        if key not in attributes and not field.is_required():
            attributes[key] = field.get_default(
                call_default_factory=True, validated_data=attributes
            )
        elif key not in attributes and not attributes.keys() <= cls.__pydantic_fields__.keys():
            raise lacks_field(name, attributes, key)
    model = object.__new__(cls)
    if attributes.keys() <= cls.__pydantic_fields__.keys():
        object.__setattr__(model, "__dict__", attributes)
    else:
        set_attributes(model, attributes)
    object.__setattr__(model, "__pydantic_fields_set__", set(fields_set))
    if not cls.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_extra__", extra)
    if private is not None or not cls.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_private__", private)
    return model
