"""LangGraph's functional API: `@entrypoint` and `@task`."""
