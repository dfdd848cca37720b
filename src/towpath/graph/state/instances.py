"""A state that is a dataclass or a pydantic model: from its values to an instance, and back.

The engine always keeps a state as a dict, by the names of the fields. Each node is given a new
instance, which a model validates anew.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, get_args

Pairs = list[tuple[str, Any]]
_Path = tuple[str | int, ...]

_EMPTY_CONTAINERS = (None, list, dict, set, tuple)
_DECODED_TYPES = ("Json", "EncodedStr", "EncodedBytes")


class StateClass:
    """Builds instances of a class whose constructor may know a field by an alias, or not at all."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self._fields = declared_fields(cls)
        config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
        self.extra: str | None = config.get("extra")
        self._paths = {} if config.get("validate_by_alias") is False else _alias_paths(cls)
        self._keywords: dict[str, str] = {}
        self._needs_names = False
        if not (config.get("populate_by_name") or config.get("validate_by_name")):
            self._keywords = _keywords_for(self._paths, self._fields)
            self._needs_names = any(
                name not in self._keywords and (name,) not in paths
                for name, paths in self._paths.items()
            )
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        self._set_afterwards = [field.name for field in fields if not field.init]
        self.made_by_factories = [
            name
            for name, field in self._fields.items()
            if field.default_factory not in (*_EMPTY_CONTAINERS, dataclasses.MISSING)
        ]

    def instance(self, values: dict[str, Any]) -> Any:
        """Return a new instance with these values, which go by the names of its fields."""
        if not (self._paths or self._set_afterwards):
            return self._cls(**values)
        late = {key: values[key] for key in self._set_afterwards if key in values}
        given = {self._keywords.get(key, key): it for key, it in values.items() if key not in late}
        if self._needs_names:
            made = self._cls.__pydantic_validator__.validate_python(given, by_name=True)
        else:
            made = self._cls(**given)
        for key, value in late.items():
            object.__setattr__(made, key, value)
        return made

    def field_at(self, place: _Path) -> Any:
        """Return the name of the field that a problem's place in a `ValidationError` lies in."""
        named = (
            name
            for name, paths in self._paths.items()
            if any(place[: len(path)] == path for path in paths)
        )
        return place[0] if place[0] in self._fields else next(named, place[0])

    def by_name(self, pairs: Pairs, keys: Mapping[str, Any]) -> Pairs:
        """Return the pairs with what is given under an alias put under its field's name.

        A name in `keys` is never taken for an alias, and a field that is given by name keeps that.
        """
        if not self._paths:
            return pairs
        given, named, used = dict(pairs), [], set()
        for name, paths in self._paths.items():
            for path in paths if name not in given else ():
                if path[0] not in keys and (found := _follow(given, path)):
                    named.append((name, found[0]))
                    used.add(path[0])
                    break
        return [(key, value) for key, value in pairs if key not in used] + named


def declared_fields(cls: Any) -> dict[str, Any]:
    """Return pydantic's or dataclasses' description of each field, with its `default_factory`."""
    if hasattr(cls, "__pydantic_fields__"):
        return dict(cls.__pydantic_fields__)
    return {it.name: it for it in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}


def default_of(field: Any) -> Any:
    """Return a field's default, or None if it has none that can be told without an instance."""
    if getattr(field, "default_factory_takes_validated_data", False):
        return None
    if field.default_factory not in (None, dataclasses.MISSING):
        return field.default_factory()
    is_required = field.is_required() if hasattr(field, "is_required") else False
    return None if is_required or field.default is dataclasses.MISSING else field.default


def _alias_paths(cls: Any) -> dict[str, list[_Path]]:
    """Return the places in an input where pydantic looks for each field that has aliases."""
    paths = {}
    for name, field in getattr(cls, "__pydantic_fields__", {}).items():
        if (alias := field.validation_alias) is not None:
            choices = getattr(alias, "choices", [alias])
            paths[name] = [tuple(getattr(it, "path", [it])) for it in choices]
    return paths


def _keywords_for(paths: dict[str, list[_Path]], fields: Mapping[str, Any]) -> dict[str, str]:
    """Return an alias for each field that has one which no other field answers to."""
    users = Counter(path[0] for own in paths.values() for path in set(own))
    users.update(name for name in fields if name not in paths)
    return {
        name: str(path[0])
        for name, own in paths.items()
        for path in reversed(own)
        if len(path) == 1 and users[path[0]] == 1
    }


def _follow(value: Any, path: _Path) -> list[Any]:
    """Return what lies at the path as a list of one, or an empty list."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return []
    return [value]


def encode_again(pairs: list[tuple[str, Any]], given: type, state: Any) -> list[tuple[str, Any]]:
    """Return the values of an instance of `given`, with those encoded that `state` will decode.

    Pydantic decodes a field such as `Json[...]` or `Base64Str` as it validates it, so an instance
    holds it decoded. The state must hold it as it was given, since a second decoding, for the next
    node, would fail or give another value.
    """
    if not (hasattr(given, "__pydantic_fields__") and hasattr(state, "__pydantic_fields__")):
        return pairs
    decoded, adapters = _adapters(given), _adapters(state)
    return [
        (key, adapters[key].dump_python(value, round_trip=True, by_alias=True, warnings=False))
        if key in decoded and key in adapters
        else (key, value)
        for key, value in pairs
    ]


@lru_cache(maxsize=256)
def _adapters(cls: Any) -> dict[str, Any]:
    """Return a `TypeAdapter` for each field of the class that is decoded."""
    from pydantic import ConfigDict, TypeAdapter

    hints = {name: it.rebuild_annotation() for name, it in cls.__pydantic_fields__.items()}
    config = ConfigDict(arbitrary_types_allowed=True)
    return {name: TypeAdapter(it, config=config) for name, it in hints.items() if _is_decoded(it)}


def _is_decoded(hint: Any) -> bool:
    cls = hint if isinstance(hint, type) else type(hint)
    is_mark = cls.__module__ == "pydantic.types" and cls.__name__ in _DECODED_TYPES
    return is_mark or any(map(_is_decoded, get_args(hint)))
