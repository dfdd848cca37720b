"""Releases, which say what version of a flow a new run gets when it is asked for by name.

A release is a record in the journal, so all the processes that share the journal agree on it.
"""

from typing import NamedTuple

import ormsgpack

from towpath.common.hashing import digest
from towpath.common.text import listing
from towpath.core.errors import InvalidInputError
from towpath.core.names import check_name
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.engine.registry import FlowRegistry, check_flow
from towpath.flow import Flow, plan_of
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import Journal
from towpath.runtime.context import new_run_id

KIND = "release"


class Release(NamedTuple):
    """A flow's stable version and, if it has one, the canary that gets a share of its new runs."""

    stable: str
    canary: str | None = None
    share: float = 0.0


def release_of(journal: Journal, flow: str) -> Release | None:
    records = journal.metadata.find(KIND, flow).values()
    return next((Release(*ormsgpack.unpackb(record)) for record in records), None)


class Releases:
    """The part of a client that records releases, and chooses among the versions of its flows."""

    def __init__(self, journal: Journal, flows: FlowRegistry) -> None:
        self._journal = journal
        self._flows = flows

    def choose(self, flow: Flow | str, run_id: str | None) -> tuple[Flow, str]:
        """Return the flow and the id for a run that is asked for.

        A flow that is given by name gets the version that is released for this id or, if the run
        is there already, the version that it has.
        """
        run_id = new_run_id() if run_id is None else run_id
        if not isinstance(flow, str):
            return flow, run_id
        check_name(run_id, "A run's id", DEFAULT_LIMITS, InvalidInputError)
        journal, versions = self._journal, self._flows.versions_of(flow)
        for run in journal.runs.find(id=run_id) if versions else ():
            if run.flow == flow:
                started = ThreadReader(journal, run.thread).start_of(run)
                return self._flows.exactly(flow, started.version or ""), run_id
        if versions[1:] and release_of(journal, flow) is None:
            raise InvalidInputError(
                f"{flow!r} has the versions {listing(versions)}. Say which gets new runs with "
                "engine.release(flow), or pass the flow itself."
            )
        version = self.version_for(flow, run_id, versions[0]) if versions else ""
        return self._flows.exactly(flow, version), run_id

    def version_for(self, flow: str, run_id: str, otherwise: str) -> str:
        """Return the version that a new run gets, which is `otherwise` if nothing is released.

        The run's id decides, so all workers agree, and a run that is sent again is the same run.
        """
        release = release_of(self._journal, flow)
        if release is None:
            return otherwise
        draw = int.from_bytes(digest(run_id.encode(errors="replace"), 8)) / 2**64
        is_canary = release.canary is not None and draw < release.share
        return release.canary or "" if is_canary else release.stable

    def stable_flows(self) -> dict[str, Flow]:
        """Return the client's flows by name, each in its stable version or else in its last."""
        flows = {name: self._flows.exactly(name, version) for name, version in self._flows.ids()}
        for name in flows:
            release = release_of(self._journal, name)
            if release is not None and release.stable in self._flows.versions_of(name):
                flows[name] = self._flows.exactly(name, release.stable)
        return flows

    def release(self, flow: Flow, share: float) -> None:
        """Make this version of a flow the stable one or, with a share below 1, its canary."""
        check_flow(flow)
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
            raise InvalidInputError(
                f"share is above 0 and at most 1, as in 0.1, not {share!r:.40}."
            )
        name, version = plan_of(flow).name, plan_of(flow).version or ""
        # A whole release needs nothing of the old one, so it also replaces one that is damaged.
        self._save(
            name, Release(version) if share == 1 else self._with_canary(name, version, share)
        )
        self._flows.add(flow)

    def end_canary(self, flow: str, is_promoted: bool) -> None:
        """Give all new runs to the flow's canary if it is promoted, or else to the stable one."""
        release = release_of(self._journal, flow)
        if release is None or release.canary is None:
            raise InvalidInputError(
                f"{flow!r} has no canary. Begin one with release(flow, share=0.1)."
            )
        self._save(flow, Release(release.canary if is_promoted else release.stable))

    def _with_canary(self, flow: str, version: str, share: float) -> Release:
        old, known = release_of(self._journal, flow), self._flows.versions_of(flow)
        others = [old.stable] if old is not None else [it for it in known if it != version]
        if len(others) != 1:
            raise InvalidInputError(
                f"A canary of {flow!r} needs a stable version beside it, and there are "
                f"{listing(others) or 'no others'}. Release that one first, with no share."
            )
        if old is not None and old.canary is not None and version == old.stable:
            raise InvalidInputError(
                f"{version!r} is the stable version of {flow!r}, and gets the runs that the canary "
                f"{old.canary!r} does not. Give the share to that, or withdraw it."
            )
        return Release(version) if others == [version] else Release(others[0], version, share)

    def _save(self, flow: str, release: Release) -> None:
        self._journal.metadata.put(KIND, flow, ormsgpack.packb(tuple(release)))
