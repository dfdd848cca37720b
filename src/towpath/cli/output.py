"""Writing a file that `--output` names."""

import os
from functools import partial
from pathlib import Path

from towpath.core.errors import InvalidInputError

_SQLITE = b"SQLite format 3"


def write_output(name: str, content: bytes, mode: int = 0o666) -> None:
    """Write the file, which gets these permissions, less the umask, if it is new."""
    path = Path(name).expanduser()
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_SQLITE)) == _SQLITE:
                    raise InvalidInputError(f"{name} is a journal or database. Name another file.")
        with open(path, "wb", opener=partial(os.open, mode=mode)) as target:
            target.write(content)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {name}: {error.strerror}.") from None
