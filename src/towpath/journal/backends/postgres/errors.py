"""Sorting PostgreSQL's errors into those worth another try, those of one row, and the rest."""

import psycopg

# These are SQLSTATE codes, or classes of them.
_PASSING = (
    "08",  # The connection failed, or a pooler lost its own.
    "25006",  # The server is read-only, as the old primary is after a switchover.
    "40001",  # Two transactions could not be serialized.
    "40P01",  # Two transactions deadlocked.
    "57P",  # The server is stopping or starting.
)
_ABOUT_THE_SERVER = ("08", "25", "40", "53", "55", "57", "58")
_ABOUT_A_ROW = (
    *("21", "22", "23", "44", "54"),  # Data exceptions, constraints and program limits.
    *("09", "27", "2F", "38", "39", "P0"),  # Triggers and the functions that they call.
)
# These functions of the server raise errors whose code says too little: a trigger's RAISE may give
# any, a row policy's is that of a missing GRANT, and an overdue VACUUM's is a program limit.
_REFUSE_A_ROW = ("exec_stmt_raise", "ExecWithCheckOptions")
_REFUSE_EVERY_ROW = ("GetNewTransactionId", "GetNewMultiXactId")


def passes_soon(error: Exception) -> bool:
    """Return whether the same transaction is likely to succeed in a moment."""
    return isinstance(error, psycopg.Error) and (error.sqlstate or "").startswith(_PASSING)


def is_about_a_row(error: Exception) -> bool:
    """Return whether the server is well, and would refuse the same values every time."""
    if not isinstance(error, psycopg.Error):
        return isinstance(error, UnicodeEncodeError)
    if error.sqlstate is None:  # It was refused before it was sent.
        return isinstance(error, psycopg.DataError)
    origin = error.diag.source_function
    if error.sqlstate.startswith(_ABOUT_THE_SERVER) or origin in _REFUSE_EVERY_ROW:
        return False
    return (
        error.sqlstate.startswith(_ABOUT_A_ROW)
        or origin in _REFUSE_A_ROW
        or "invalid memory alloc request size" in str(error)  # A row of over 1 GB.
    )


def cause_of(error: Exception) -> str:
    """Return the error's message on one line, without the details that may quote a whole row."""
    primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    return " ".join((primary or str(error)).split()).rstrip(".")
