"""An outside world that effects change, and that remembers every call."""

import threading

from towpath import NOT_DONE, effect, get_runtime


class World:
    def __init__(self):
        self.log = []
        self.held = {}  # By idempotency key.
        self.trouble = {}  # By name: for its next calls, what to do before or after taking hold.

    def effect(self, name, *, reconciles=False, undoes=True, **options):
        def call(*args):
            key = get_runtime().idempotency_key
            before, after = self._next_trouble(name)
            before()
            if not (options.get("idempotent") and key in self.held):
                self.log.append(name)
                self.held[key] = f"{name} done"
            after()
            return f"{name} done"

        def undo(result, *args):
            assert result == f"{name} done"
            self._next_trouble(f"undo {name}")[0]()
            self.log.append(f"undo {name}")

        def reconcile(key, *args):
            return self.held.get(key, NOT_DONE)

        extras = {"reconcile": reconcile if reconciles else None, "compensate": undoes and undo}
        return effect(call, name=name, **{k: it for k, it in extras.items() if it} | options)

    def before(self, name, *actions):
        self.trouble[name] = [(_action(it), _nothing) for it in actions]

    def after(self, name, *actions):
        self.trouble[name] = [(_nothing, _action(it)) for it in actions]

    def _next_trouble(self, name):
        return (self.trouble.get(name) or [(_nothing, _nothing)]).pop(0)


class Gate:
    """Holds a call until the test opens it."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, *_):
        self.reached.set()
        assert self.opened.wait(60)

    def wait(self):
        assert self.reached.wait(60)

    def open(self):
        self.opened.set()


def effect_statuses(run):
    return [(effect.name, effect.status) for effect in run.effects]


def _action(trouble):
    def raise_it():
        raise trouble

    return raise_it if isinstance(trouble, BaseException) else trouble


def _nothing():
    pass
