"""The `config` of a call, in LangGraph's form."""

from collections.abc import Mapping
from typing import Any

from towpath.core.errors import InvalidInputError

DEFAULT_STEP_LIMIT = 10_007

_SECTIONS = ("configurable", "metadata")
_LIMITS = ("recursion_limit", "max_concurrency")
_OWN_KEYS = {*_SECTIONS, *_LIMITS, "callbacks", "run_id", "run_name", "tags"}
_COORDINATES = {"thread_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map"}
_COORDINATES |= {f"langgraph_{name}" for name in ("step", "node", "checkpoint_ns")}
_AS_GOOD_AS_INFINITE = 10**15
_SCALARS = (str, int, float, bool)

Config = dict[str, Any]


def read_config(config: Mapping[str, Any] | None, inherited: Config | None = None) -> Config:
    """A checked copy that has both sections. A key that is not a setting is a configurable."""
    merged: Config = {**(inherited or {})}
    for section in _SECTIONS:
        merged[section] = {**merged.get(section, {})}
    if config is None:
        return merged
    if not isinstance(config, Mapping):
        raise InvalidInputError(f"config must be a dict, not {config!r:.80}.")
    for key, value in config.items():
        if value is None:
            continue
        if key in _LIMITS:
            if not (isinstance(value, int | float) and value >= 1):
                raise InvalidInputError(f"{key} must be at least 1, not {value!r}.")
            merged[key] = int(min(value, _AS_GOOD_AS_INFINITE))
        elif key in _SECTIONS:
            merged[key].update(value)
        elif key == "tags":
            merged[key] = list(dict.fromkeys([*merged.get(key, ()), *value]))
        elif key == "callbacks":
            merged[key] = _with_callbacks(merged.get(key), value)
        elif key in _OWN_KEYS:
            merged[key] = value
        else:
            merged["configurable"][key] = value
    return merged


def _with_callbacks(old: Any, new: Any) -> Any:
    """Each is a list of LangChain handlers, or a manager, which already has its parent's."""
    if old is None or not isinstance(new, list):
        if isinstance(old, list):
            return _with_callbacks(new, old)
        return new
    if isinstance(old, list):
        return [*old, *(handler for handler in new if handler not in old)]
    manager = old.copy()
    for handler in new:
        manager.add_handler(handler, inherit=True)
    return manager


def storable_part(config: Config) -> Config:
    """What a run keeps of its config, so that another process can resume it alike."""
    limits = {key: config[key] for key in _LIMITS if key in config}
    return limits | {name: kept for name in _SECTIONS if (kept := _scalars(config[name]))}


def checkpoint_metadata(config: Config) -> dict[str, Any]:
    return _scalars(config["configurable"]) | _scalars(config["metadata"])


def user_metadata(config: Config) -> dict[str, Any]:
    metadata = config["metadata"].items()
    own = {key: it for key, it in metadata if key not in _COORDINATES and "langgraph_" not in key}
    return own | {"tags": config["tags"]} if config.get("tags") else own


def _scalars(section: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in section.items()
        if type(value) in _SCALARS and key not in _COORDINATES and not str(key).startswith("__")
    }
