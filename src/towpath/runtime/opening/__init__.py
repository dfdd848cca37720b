"""Opening a call: from what a caller asks for to a flow that a driver can obey.

A driver is given a `Session` (`session.py`), which opens the flow and is closed afterwards. There
are three: the plain one records nothing, `nested.py` has that of a flow inside a recorded task, and
`thread.py` that of a run on a thread of the journal.

Every recorded run comes in by one door, whether from `invoke`, an `Engine`, a worker or a command:

- `requests.py` has what can be asked of a thread, and the policies by which the callers differ.
- `thread.py` waits for its turn, holds the thread's lease, and calls `open_run`.
- `run.py` has `open_run`, which turns a request into events and a flow.
"""
