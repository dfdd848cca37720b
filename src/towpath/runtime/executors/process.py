"""`isolate="process"`: one attempt in a child process of its own.

The child is a new interpreter and not a fork, which would inherit locks that other threads hold.
Unlike one of `multiprocessing`, it does not run the program's main script again, and it can tell
its parent of progress and cost as it goes. `child.py` is its side, and `supervisor.py` sees to it
that nothing is left running.
"""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial, wraps
from importlib.machinery import PathFinder
from typing import IO, Any, Self

from towpath.core.errors import ProcessDiedError, SerializationError
from towpath.runtime.executors.supervisor import RETURNED, STOP
from towpath.runtime.tasks.api import Runtime, runtime_of
from towpath.runtime.tasks.attempt import Attempt, running_attempt
from towpath.system.extras import needing
from towpath.system.process import process

with needing("cloudpickle", "An isolated task", "process"):
    import cloudpickle

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from towpath.runtime.executors.child import main; main()"
)
_STOP_SECONDS = 5.0


class ChildTraceback(Exception):
    """The cause of an exception from a child process. Its text is the child's traceback."""


class _Child:
    """The child process and all that it starts, which end when the `with` block does."""

    def __init__(self) -> None:
        (self._control, their_control), (pipe, their_pipe) = (
            socket.socketpair(),
            socket.socketpair(),
        )
        is_supervised = sys.platform != "win32"
        with their_control, their_pipe, pipe:
            paths = map(os.path.abspath, sys.path)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(their_control.fileno()), *paths],
                stdin=subprocess.PIPE,
                # Unlike a pipe, a socket can be shut though a fork of the task still holds it.
                stdout=their_pipe.fileno() if is_supervised else subprocess.PIPE,
                pass_fds=[their_control.fileno()] if is_supervised else [],
                start_new_session=True,  # So that what it starts can be killed with it.
            )
            self.output: IO[bytes] = self.process.stdout or pipe.makefile("rb")

    def stop(self, word: bytes = STOP) -> None:
        """Have the task killed. Any thread may call this, and it does not wait."""
        with suppress(OSError):
            if sys.platform == "win32":
                self.process.kill()
            else:
                self._control.send(word)

    def exit_code(self) -> int:
        """Wait for the task's process to end, and return its code, or minus its signal."""
        told = b""
        if sys.platform != "win32" and self.process.returncode is None:
            self._control.settimeout(_STOP_SECONDS)
            with suppress(OSError):  # There is no word from a supervisor that was itself killed.
                told = self._control.recv(16)
            with suppress(OSError):  # Until the supervisor is reaped, its id is no other group's.
                os.killpg(self.process.pid, signal.SIGKILL)
        code = self.process.wait()
        return int(told) if told else code

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with suppress(BrokenPipeError), self._control, self.output, self.process:
            self.stop(RETURNED if error is None else STOP)
            self.exit_code()


def isolated(
    function: Callable[..., Any],
    portable: Callable[[Any], Any],
    around: Callable[[str], AbstractContextManager[None]],
) -> Callable[..., Any]:
    """Return a function that calls this one in a child process.

    `portable` gives, for the value of each keyword argument, what is sent in its place. The child
    loads and calls the function within `around(task)`.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        attempt = running_attempt("An isolated task")
        attempt.is_starting_up = True
        job = _job(attempt, function, args, {k: portable(it) for k, it in kwargs.items()})
        with _Child() as child:
            attempt.on_cancel(child.stop)
            return _exchange(
                attempt, child, job, _source_of(function), partial(around, attempt.path)
            )

    return call


def _job(attempt: Attempt, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    runtime = runtime_of(attempt)
    names = ("run_id", "task", "attempt", "scheduled_at", "idempotency_key")
    facts = {name: getattr(runtime, name) for name in names}
    fields = {"context": runtime.context, "execution_info": runtime.execution_info}
    # What was filled in for a node belongs to this process, so the child makes its own.
    remade = [
        name for name, it in kwargs.items() if isinstance(it, Runtime) or _is_writer(name, it)
    ]
    plain = {name: it for name, it in kwargs.items() if name not in remade}
    module = sys.modules.get(getattr(function, "__module__", ""))
    is_by_value = module is not None and not _can_be_imported(module.__name__)
    with process.pickling_lock:
        try:
            if is_by_value:
                cloudpickle.register_pickle_by_value(module)
            return bytes(cloudpickle.dumps((function, args, plain, remade, facts, fields)))
        except Exception as error:
            raise SerializationError(
                f"Task {attempt.path!r} cannot be sent to a child process: {error}. Its function "
                "and arguments must be picklable, so open connections and locks inside it."
            ) from error
        finally:
            if is_by_value:
                cloudpickle.unregister_pickle_by_value(module)


def _source_of(function: Callable[..., Any]) -> str:
    return str(getattr(getattr(function, "__code__", None), "co_filename", ""))


def _is_writer(name: str, value: Any) -> bool:
    return name == "writer" and getattr(value, "__module__", "") == Runtime.__module__


def _can_be_imported(module: str) -> bool:
    package = module.partition(".")[0]
    is_script = package == "__main__"  # cloudpickle sends those by value anyway.
    return is_script or package in sys.builtin_module_names or bool(PathFinder.find_spec(package))


def _exchange(attempt: Attempt, child: _Child, job: bytes, source: str, around: object) -> Any:
    """Send the job, and act on the child's messages until it has a result or an error.

    `source` is the file of the task's function, for the child's traceback.
    """
    stdin, stdout = child.process.stdin, child.output
    assert stdin is not None
    runtime = runtime_of(attempt)
    with suppress(BrokenPipeError):
        pickle.dump((job, source, around, _log_levels()), stdin)
        stdin.flush()
    while True:
        try:
            message = pickle.load(stdout)
        except (EOFError, pickle.UnpicklingError):
            attempt.check_wanted()
            raise ProcessDiedError(_cause_of_death(attempt, child.exit_code())) from None
        kind, *content = pickle.loads(message)
        if kind == "ready":
            attempt.began_at = attempt.beat_at = attempt.flow.run.now()
            attempt.is_starting_up = False
        elif kind == "log":
            _log(content[0])
        elif kind == "spend":
            runtime.spend(content[0], tokens=content[1])
        elif kind == "result":
            return content[0]
        elif kind == "error":
            raise content[0] from ChildTraceback(f"\n{content[1]}")
        else:
            getattr(runtime, kind)(*content)


def _log(fields: dict[str, Any]) -> None:
    """Handle a record of the child's. It is made here, so that it names the task like any other."""
    name, level, path, line = (fields[key] for key in ("name", "levelno", "pathname", "lineno"))
    logger = logging.getLogger(name)
    record = logger.makeRecord(name, level, path, line, fields["msg"], (), None)
    vars(record).update(fields)
    logger.handle(record)


def _log_levels() -> dict[str, int]:
    loggers = logging.root.manager.loggerDict.copy().items()
    own = {name: it.level for name, it in loggers if isinstance(it, logging.Logger) and it.level}
    return {"": logging.root.level, **own}


def _cause_of_death(attempt: Attempt, code: int) -> str:
    how = f"exited with code {code}"
    if code < 0:
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"The process of task {attempt.path!r} {how} before it gave a result."
