"""The forms that LangChain and LangGraph give to configs, callbacks and streams.

The runtime knows none of them. This package turns a caller's config into `RunOptions`, and serves
callbacks and streams through instruments. It imports LangChain only for a program that uses it.
"""
