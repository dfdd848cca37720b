"""The state graph API, which is LangGraph's.

`builder.py` records nodes and edges in a blueprint, `compiler.py` makes a plan of that, and
`compiled.py` is the flow that runs the plan. `state/` reads the state's schema, `nodes/` is the
code that an attempt runs, and `history/` reads and edits threads. The rule that runs the steps is
in `core/superstep/`.
"""
