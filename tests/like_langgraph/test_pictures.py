"""`get_graph()`, as data and as Mermaid text."""

from typing import Literal

from support.peers import differential


@differential
def test_nodes_edges_and_mermaid(lg):
    def goes(state) -> lg.Command[Literal["a", "__end__"]]: ...

    def routes(state) -> Literal["g", "j"]: ...

    inner = lg.graph(">x", "x>y").compile()
    nodes = {"s": inner, "g": goes, "d": (None, {"destinations": {"a": "back"}, "defer": True})}
    builder = lg.graph(">a", "s>z", "a+s>j", z=(None, {"metadata": {"k": 1}}), **nodes)
    builder.add_conditional_edges("a", print, {True: "s", "d": "d", "stop": lg.END})
    graph = builder.add_conditional_edges("z", routes).compile(interrupt_before=["z"])
    for picture in (graph.get_graph(), graph.get_graph(xray=True)):
        yield [(node.id, node.name, node.metadata) for node in picture.nodes.values()]
        yield picture.edges, picture.to_json()["edges"], picture.first_node().id
        yield picture.draw_mermaid()
    yield graph.get_graph().draw_mermaid(with_styles=False)
    yield graph.get_graph().draw_mermaid(frontmatter_config={"config": {"theme": "dark"}})
