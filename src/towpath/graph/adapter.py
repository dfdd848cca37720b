"""A compiled graph as a true LangChain runnable, which brings the methods that those share."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from towpath.system.extras import needing

with needing("langchain-core", "Using a graph as a runnable"):
    from langchain_core.runnables import Runnable


class GraphRunnable(Runnable[Any, Any]):
    """Passes `invoke` and `stream` to a graph, and inherits the rest from LangChain."""

    def __init__(self, flow: Any) -> None:
        self.flow = flow
        self.name = flow.name

    def invoke(self, input: Any, config: Any = None, **options: Any) -> Any:
        return self.flow.invoke(input, config, **options)

    async def ainvoke(self, input: Any, config: Any = None, **options: Any) -> Any:
        return await self.flow.ainvoke(input, config, **options)

    def stream(self, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        yield from self.flow.stream(input, config, **options)

    async def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        async with aclosing(self.flow.astream(input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk

    @property
    def InputType(self) -> Any:
        return self.flow._program.input.source

    @property
    def OutputType(self) -> Any:
        return self.flow._program.output.source

    def get_input_schema(self, config: Any = None) -> Any:
        return self.flow.get_input_schema()

    def get_output_schema(self, config: Any = None) -> Any:
        return self.flow.get_output_schema()
