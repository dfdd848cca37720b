"""Random state graphs, with questions, routers, Sends, joins and subgraphs."""

NAMES = ["a", "B", "n10", "n2", "z"]
BUDGET = 7


def node_of(lg, name, kind, targets):
    def node(state):
        update = {"log": [f"{name}{len(state['log'])}"]}
        if kind == "asks":
            update["log"].append(lg.interrupt(update["log"][0]))
        if kind == "goes" and len(state["log"]) < BUDGET:
            return lg.Command(update=update, goto=targets)
        return None if kind == "idle" else update

    return node


def router_of(targets):
    return lambda state: targets if len(state["log"]) < BUDGET else []


def build(lg, chance, depth=0):
    def some_targets():
        sends = [lg.Send(name, {"log": ["sent"] * BUDGET}) for name in leaves]
        return chance.sample(names + sends, chance.randint(1, 2))

    names = chance.sample(NAMES, chance.randint(2, 5 - 2 * depth))
    kinds = {it: chance.choice(["logs"] * 4 + ["asks", "goes", "idle", "graph"]) for it in names}
    leaves = [name for name in names if kinds[name] != "graph"]
    builder = lg.graph()
    for name, kind in kinds.items():
        node = node_of(lg, name, kind, some_targets())
        if kind == "graph" and depth == 0:
            inner = build(lg, chance, depth + 1).compile()
            node = lambda state, inner=inner: {"log": inner.invoke({"log": []})["log"][-1:]}  # noqa: E731
        builder.add_node(name, node, defer=chance.random() < 0.15)
    for name in names[: chance.randint(1, 2)]:
        builder.add_edge(lg.START, name)
    for place, name in enumerate(names):
        for later in names[place + 1 :]:
            if chance.random() < 0.35:
                builder.add_edge(name, later)
        if chance.random() < 0.3 and kinds[name] != "idle":
            builder.add_conditional_edges(name, router_of(some_targets()))
        if place > 1 and chance.random() < 0.25:
            builder.add_edge(chance.sample(names[:place], 2), name)
    return builder
