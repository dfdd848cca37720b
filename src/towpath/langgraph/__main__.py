"""`python -m towpath.langgraph`: run a script or a module as Python would, under the alias."""

import os
import runpy
import sys

from towpath.langgraph import install

_USAGE = """\
usage: python -m towpath.langgraph SCRIPT [ARGUMENT ...]
       python -m towpath.langgraph -m MODULE [ARGUMENT ...]

Runs a Python program in which `import langgraph` gives Towpath."""


def main(arguments: list[str]) -> None:
    first = arguments[0] if arguments else "-"
    if first in ("-h", "--help"):
        print(_USAGE)
    elif first == "-m" and len(arguments) > 1:
        install()
        sys.argv[:] = arguments[1:]
        # This is what `python -m` calls, so a missing module gives Python's own one line.
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
    elif first.startswith("-") or not os.path.exists(first):
        problem = "" if first.startswith("-") else f"There is no file {first!r}.\n"
        print(problem + _USAGE, file=sys.stderr)
        sys.exit(2)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(first))
        install()
        sys.argv[:] = arguments
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
