"""A fork and its source's effects. It shares those that it keeps, and repeats none unasked."""

from collections.abc import Collection, Iterable

from towpath.core.errors import RunConflictError
from towpath.core.events import REUSED, EffectCompleted
from towpath.core.state.effects import EffectRecord, EffectStatus
from towpath.core.status import RunStatus
from towpath.engine.read.reader import RunReader
from towpath.journal.log.effects import EffectLogWriter, before_joining
from towpath.journal.protocols import KeyRow
from towpath.runtime.effects.branching import CheckpointEffects, listed


class ForkedEffects(CheckpointEffects):
    """Decides which of a run's effects its fork keeps, so that the fork does not repeat them."""

    def __init__(self, run: RunReader, may_repeat: bool) -> None:
        super().__init__(run.log, run.id)
        self._run = run
        self._may_repeat = may_repeat
        self._kept: list[EffectRecord] = []
        self._names: dict[str, str] | None = None

    def keep_before(self, seq: int) -> None:
        """Keep the effects that a graph made before the checkpoint with this number."""
        self.check_none_undone_before(seq, "")
        self._keep(self.before(seq), self.repeatable_from(seq))

    def undone_tasks(self) -> set[str]:
        """Return the tasks of a DAG whose effects were undone, which its fork must run again."""
        return {self._task_of(record) for record in self.effect_state.undone()}

    def keep_of_tasks(self, tasks: Collection[str]) -> None:
        records = self.effect_state.effects.values()
        others = (it for it in records if it.would_repeat and self._task_of(it) not in tasks)
        self._keep((it for it in records if self._task_of(it) in tasks), list(others))

    def share_with(self, effect_log: EffectLogWriter) -> list[KeyRow]:
        """Record the kept effects in the fork's effect log, and return the claims to commit too.

        Then the last of the two runs to fail undoes them, and a succeeded source never does.
        """
        source, claims = self._run.id, []
        for record in self._kept:
            can_undo = record.intent.can_undo and self._run.row.status is not RunStatus.SUCCEEDED
            site = record.intent.site
            if self._names is not None:  # A DAG's fork has only its present names.
                site = [self._present_label(record) + "@", *site[1:]]
            intent = record.intent._replace(is_reused=True, can_undo=can_undo, site=site)
            for event in (intent, EffectCompleted(record.key, record.result, REUSED, source)):
                effect_log.record(event, updates_key=False)
            if can_undo:
                row = self._run.journal.keys.get(record.key)
                row = row or effect_log.row_of(record)._replace(run=source, users=[source])
                row = before_joining(row, effect_log.run_id)
                claims.append(row._replace(users=[*row.users, effect_log.run_id]))
        return claims

    def _keep(self, kept: Iterable[EffectRecord], repeated: list[EffectRecord]) -> None:
        kept = list(kept)
        undoing = (EffectStatus.COMPENSATING, EffectStatus.COMPENSATION_FAILED)
        if self._run.row.status is RunStatus.COMPENSATING or any(
            it.status in undoing for it in kept
        ):
            raise RunConflictError(
                f"Run {self._run.id!r} is undoing its effects. Fork it once that is done."
            )
        if repeated and not self._may_repeat:
            raise RunConflictError(
                f"This fork would repeat effects of run {self._run.id!r} that stand: "
                f"{listed(repeated)}. Fork after them, or allow that with repeat_effects=True "
                "(--repeat-effects)."
            )
        self._kept = [record for record in kept if record.status is EffectStatus.COMPLETED]

    def _present_label(self, record: EffectRecord) -> str:
        if self._names is None:
            former = self._run.point().first_names
            tasks = self._run.shape().node_names
            self._names = {former.get(name, name): name for name in tasks}
        label = record.intent.site[0].removesuffix("@")
        name, bracket, item = label.rpartition("[")
        return self._names.get(label) or self._names.get(name, name) + bracket + item

    def _task_of(self, record: EffectRecord) -> str:
        label = self._present_label(record)
        is_item = record.intent.site[0].removesuffix("@") not in (self._names or ())
        return label.rpartition("[")[0] if is_item else label
