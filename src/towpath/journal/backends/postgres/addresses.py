"""From an address of PostgreSQL's to libpq's parameters.

libpq's own errors quote the address, password and all, so none of them is passed on. A password
with a sign that is not escaped spills into the parts after it. An error therefore names the part
that is wrong, and quotes it only where it cannot be a piece of the password.
"""

import re
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from towpath.common.text import did_you_mean
from towpath.core.errors import JournalError
from towpath.core.names import is_storable
from towpath.journal.addresses import POSTGRES_SCHEME

PARAMETERS = frozenset(option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults())

# These tune SQLAlchemy's drivers, and say nothing about which database is meant.
_DRIVER_OPTIONS = (
    "async_fallback",
    "command_timeout",
    "prepare_threshold",
    "prepared_statement_cache_size",
    "statement_cache_size",
)
_PLACE = ("host", "hostaddr", "port", "dbname", "user")
_OTHER_DRIVERS_NAMES = {
    "database": "dbname",
    "db": "dbname",
    "pwd": "password",
    "server": "host",
    "uid": "user",
    "username": "user",
}
_URL = re.compile(
    r"(?s)(?:(?P<user>[^:@/]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<hosts>[^/?]*)(?:/(?P<name>[^?]*))?(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?s)(?:\[[^\]]+\]|[^:\[\]]*)(?::(?P<port>.*))?")
_KEYWORD = re.compile(r"(?s)\s*(?P<name>[^\s=]+)\s*(?P<value>=\s*(?:'(?:\\.|[^'\\])*'|\S*))?")
_ESCAPING = "Write @ as %40, / as %2F, & as %26, = as %3D, a space as %20 and % as %25."


def parameters_of(address: str) -> dict[str, Any]:
    """Parse a URL, in libpq's or SQLAlchemy's spelling, or a list of keywords and values."""
    if not is_storable(address):
        raise _wrong("text", "holds NUL or a lone surrogate", "Check where it was read from.")
    if scheme := POSTGRES_SCHEME.match(address):
        address = _libpq_url(address[scheme.end() :], has_driver=bool(scheme["driver"]))
    elif re.match(r"[^=]*:/|[^=]+$", address):
        raise _wrong("scheme", "is not postgresql://", "Give postgresql://user:password@host/name.")
    else:
        _check_keywords(address)
    try:
        parameters = conninfo_to_dict(address)
    except psycopg.Error:
        raise _wrong(
            "form", "is not one that libpq reads", "Check its quotes and escapes."
        ) from None
    if any(re.search(r";\s*[\w ]+=", str(parameters.get(it, ""))) for it in _PLACE):
        raise _wrong("form", "has semicolons between its parameters", "Put spaces between them.")
    for port in str(parameters.get("port", "")).split(","):
        _check_port(port, may_quote=False)
    for host in str(parameters.get("host", "")).split(","):
        if not host.startswith(("/", "@")) and re.search(r"^\.|\.\.|[^.]{64}", host):
            raise _wrong("host", "is not a valid name", "Look for a dot too many, or too few.")
    return parameters


def settings_in_options(options: str) -> dict[str, str]:
    """Return the server's settings that `options` gives as `-c name=value` or `--name=value`."""
    words = re.findall(r"(?:\\.|\S)+", options)
    settings = {}
    for before, word in zip(["", *words], words, strict=False):
        if before == "-c" or word.startswith(("-c", "--")):
            setting = re.sub(r"\\(.)", r"\1", word if before == "-c" else word[2:])
            name, equals, value = setting.partition("=")
            if equals:
                settings[name.replace("-", "_").lower()] = value
    return settings


def _libpq_url(rest: str, has_driver: bool) -> str:
    """Check each part of what follows the scheme, and return the URL as libpq spells it."""
    url = _URL.fullmatch(rest)
    assert url is not None  # Any text matches.
    query = url["query"] or ""
    names = [parameter.partition("=")[0] for parameter in query.split("&")]
    spills_into_query = "@" in query and url["user"] is None and not PARAMETERS.issuperset(names)
    if spills_into_query or any("@" in part for part in (url["hosts"], url["name"] or "", *names)):
        raise _wrong("password or user", "has an @ or a / that is not escaped", _ESCAPING)
    for part, group in [("user", "user"), ("password", "password"), ("database's name", "name")]:
        _check_escapes(part, url[group] or "")
    for each in url["hosts"].split(","):
        if (host := _HOST.fullmatch(each)) is None or ":" in (host["port"] or ""):
            raise _wrong("host", "is not valid", "Put an IPv6 address in brackets: [::1]:5432.")
        _check_port(host["port"] or "", may_quote=url["user"] is not None and "@" not in query)
        _check_escapes("host", each)
    before_query = rest[: url.start("query")] if query else rest
    return f"postgresql://{before_query}{_libpq_query(query, has_driver)}"


def _libpq_query(query: str, has_driver: bool) -> str:
    parameters: dict[str, str] = {}
    hosts: list[str] = []
    may_quote = "@" not in query
    for parameter in filter(None, query.split("&")):
        name, equals, value = parameter.partition("=")
        name = unquote(name)
        if name in _DRIVER_OPTIONS:
            continue
        if name == "ssl":  # That is asyncpg's name for it.
            modes = {"true": "require", "false": "disable"}
            name, value = "sslmode", modes.get(value.lower(), value)
        _check_parameter(name, bool(equals), may_quote, _ESCAPING)
        # SQLAlchemy writes a space as +, which libpq takes as it stands.
        if has_driver or (name == "options" and re.search(r"-c\+|\+-[-c]", value)):
            value = value.replace("+", "%20")
        parameters[name] = value.replace("=", "%3D")
        _check_escapes(f"parameter {name!r}", value)
        hosts += [value] if name == "host" else []
        may_quote = may_quote and "password" not in name
    # SQLAlchemy repeats host=name:port for each server, where libpq wants two lists.
    servers = [re.split("(?i):|%3A", host) for host in hosts]
    if servers and all(len(server) == 2 and server[1].isdigit() for server in servers):
        parameters["host"], parameters["port"] = map(",".join, zip(*servers, strict=True))
    elif hosts:
        parameters["host"] = ",".join(hosts)
    return "&".join(f"{name}={value}" for name, value in parameters.items())


def _check_keywords(address: str) -> None:
    may_quote = True
    for keyword in _KEYWORD.finditer(address):
        name, fix = keyword["name"], "Put a value that has spaces in single quotes."
        _check_parameter(name, bool(keyword["value"]), may_quote, fix)
        if re.fullmatch(r"(?s)=\s*'(?:\\.|[^'\\])*", keyword["value"]):
            raise _wrong(f"parameter {name!r}", "has a quote that is not closed", "Close it.")
        may_quote = may_quote and "password" not in name


def _check_parameter(name: str, has_value: bool, may_quote: bool, fix: str) -> None:
    if name not in PARAMETERS and name != "requiressl":  # libpq still takes that old name.
        part = f"parameter {name[:40]!r}" if may_quote else "parameter after the password"
        if own := _OTHER_DRIVERS_NAMES.get(name.lower()):
            fix = f"Did you mean {own!r}?"
        elif hint := did_you_mean(name, PARAMETERS).strip():
            fix = hint
        elif may_quote:
            fix = "Remove it. A setting of the server, such as search_path, goes in `options`."
        raise _wrong(part, "is not one of libpq's", fix)
    if not has_value:
        raise _wrong(f"parameter {name!r}", "has no value", f"Write {name}=VALUE.")


def _check_port(port: str, may_quote: bool) -> None:
    if port and not (re.fullmatch(r"\s*[0-9]{1,5}\s*", port) and 0 < int(port) < 65536):
        raise _wrong(
            f"port {port[:20]!r}" if may_quote else "port",
            "is not a number from 1 to 65535",
            "PostgreSQL's usual port is 5432.",
        )


def _check_escapes(part: str, text: str) -> None:
    if re.search(r"%(?![0-9a-fA-F]{2})|%00|\S +\S", text) or "\ufffd" in unquote(text):
        raise _wrong(part, "has a % or a space that is not escaped", _ESCAPING)


def _wrong(part: str, fault: str, fix: str) -> JournalError:
    return JournalError(f"In the database's address, the {part} {fault}. {fix}")
