"""Which version of a flow its new runs get, when they are asked for by the flow's name."""

from collections.abc import Collection
from typing import NamedTuple

import ormsgpack

from towpath.common.hashing import digest
from towpath.common.text import listing
from towpath.core.errors import InvalidInputError
from towpath.journal.protocols import Journal

KIND = "release"


class Release(NamedTuple):
    stable: str
    canary: str | None = None
    share: float = 0.0


def release_of(journal: Journal, flow: str) -> Release | None:
    notes = journal.metadata.find(KIND, flow).values()
    return next((Release(*ormsgpack.unpackb(note)) for note in notes), None)


def version_for(journal: Journal, flow: str, run_id: str, otherwise: str) -> str:
    """By the run's id, so that all workers agree, and a run that is sent again is the same run."""
    release = release_of(journal, flow)
    if release is None:
        return otherwise
    lot = int.from_bytes(digest(run_id.encode(errors="replace"), 8)) / 2**64
    return release.canary if release.canary is not None and lot < release.share else release.stable


def record_release(
    journal: Journal, flow: str, version: str, share: float, known: Collection[str]
) -> None:
    """`known` are the versions that the engine has."""
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
        raise InvalidInputError(f"share is above 0 and at most 1, as in 0.1, not {share!r:.40}.")
    if share == 1:  # It needs nothing of the old one, so it also replaces one that is damaged.
        _save(journal, flow, Release(version))
        return
    old = release_of(journal, flow)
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
    is_canary = others != [version]
    _save(journal, flow, Release(others[0], version, share) if is_canary else Release(version))


def end_canary(journal: Journal, flow: str, is_promoted: bool) -> None:
    release = release_of(journal, flow)
    if release is None or release.canary is None:
        raise InvalidInputError(f"{flow!r} has no canary. Begin one with release(flow, share=0.1).")
    _save(journal, flow, Release(release.canary if is_promoted else release.stable))


def _save(journal: Journal, flow: str, release: Release) -> None:
    journal.metadata.put(KIND, flow, ormsgpack.packb(tuple(release)))
