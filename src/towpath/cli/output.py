"""Writing a file that `--output` names."""

from pathlib import Path

from towpath.core.errors import InvalidInputError

_SQLITE = b"SQLite format 3"


def write_output(name: str, content: bytes) -> None:
    path = Path(name).expanduser()
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_SQLITE)) == _SQLITE:
                    raise InvalidInputError(f"{name} is a journal or database. Name another file.")
        path.write_bytes(content)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {name}: {error.strerror}.") from None
