"""The DAG API, which turns the tasks that a user declares into a plan that the core can run.

`builder.py` has the public `DAG`, and `task.py` its `Task`. `compiler.py` makes a node of each
task: `binding.py` decides what fills each parameter, and `bodies.py` is the code that an attempt
runs. The rule that decides when a task starts is in `core/dag/`.
"""
