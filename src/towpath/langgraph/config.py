"""As `langgraph.config`."""

from towpath.execution.runtime import get_config, get_store, get_stream_writer

__all__ = ["get_config", "get_store", "get_stream_writer"]
