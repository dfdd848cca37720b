"""Small tasks and readings that many tests share."""

import asyncio

from towpath import retry_policy


def at_once(max_retries=3, **options):
    return retry_policy(max_retries, base_delay=0, **options)


def returning(value):
    return lambda *results: value


def arguments(*results):
    return results


def broken(*results):
    raise ValueError("broken")


async def forever(*results):
    await asyncio.Event().wait()


def failing(times, then="ok", error=ConnectionError):
    def task(*results):
        task.calls += 1
        if task.calls <= times:
            raise error(f"call {task.calls}")
        return then

    task.calls = 0
    return task


def statuses(run):
    return {task.name: task.status for task in run.tasks}


def exactly(value):
    """A form that is equal only for values that are alike in type and order, all the way down."""
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(exactly(item)) for item in value)
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), repr(value)
