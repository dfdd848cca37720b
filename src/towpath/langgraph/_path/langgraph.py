"""Installs the alias in a child process, when that first imports `langgraph`.

`towpath.langgraph.install` puts this folder on the path that children inherit. An interpreter that
has no Towpath gets its own LangGraph.
"""

import os
import sys
from importlib import import_module

try:
    from towpath.langgraph import install
except ImportError:
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
    del sys.modules["langgraph"]
else:
    del sys.modules["langgraph"]
    install()

import_module("langgraph")  # An import gives whatever is in `sys.modules` when this file ends.
