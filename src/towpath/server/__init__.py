"""The HTTP API and Studio."""

try:
    from towpath.server.app import create_app
except ModuleNotFoundError as error:
    raise ImportError(
        f"The server needs Towpath's extra `server` ({error.name} is missing): run "
        "`pip install fastapi uvicorn sse-starlette jinja2 prometheus-client fast-sugiyama`."
    ) from error

__all__ = ["create_app"]
