"""The meters of a run's flows, which go on from what earlier attempts and owners have used."""

from towpath.core.events import BudgetUsed
from towpath.core.plan import Plan
from towpath.core.policies.budget import Budget, Meter
from towpath.runtime.effects.log import EffectLog

_NO_LIMITS = Budget()


class Meters:
    """Makes a meter for each flow that a budget applies to, and records their totals."""

    def __init__(self, effect_log: EffectLog) -> None:
        self._effect_log = effect_log
        self._by_site: dict[str, Meter] = {}  # Only flows with a budget of their own are here.

    def open(self, site: str, plan: Plan, outer: Meter | None, now: float) -> Meter:
        """Return a meter for the flow at this site, which goes on from that flow's last one."""
        used = self._effect_log.state.used.get(site, BudgetUsed(site))
        if (earlier := self._by_site.get(site)) is not None:
            used = earlier.used(now)._replace(seconds=used.seconds)
        meter = Meter(plan.name, plan.budget or _NO_LIMITS, outer, used, now)
        if plan.budget is not None:
            self._by_site[site] = meter
        return meter

    def record_use(self, meter: Meter, now: float) -> None:
        """Add the totals of this meter, and of those around it, to the run's next commit."""
        with self._effect_log.lock:
            for each in meter.chain():
                if self._by_site.get(each.flow) is each:
                    self._effect_log.record(each.used(now))
