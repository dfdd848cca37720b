"""Forms for Pendulum's dates, times, durations and time zones."""

import pendulum

from towpath.journal.codec.form import Form
from towpath.journal.codec.standard import split_zone
from towpath.journal.codec.subclasses import form_for_subclass

FORMS: dict[type, Form] = {
    pendulum.Timezone: Form("pendulum.Timezone", split_zone, pendulum.Timezone),
    pendulum.FixedTimezone: Form(
        "pendulum.FixedTimezone", lambda zone: (zone.offset, zone.name), pendulum.FixedTimezone
    ),
    pendulum.Interval: Form("pendulum.Interval", lambda it: it.__reduce__()[1], pendulum.Interval),
    **{
        cls: form_for_subclass(cls, f"pendulum.{cls.__name__}")
        for cls in (pendulum.Date, pendulum.DateTime, pendulum.Duration, pendulum.Time)
    },
}
