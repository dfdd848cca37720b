"""`import_threads`, which brings over what LangGraph has saved. It never imports LangGraph.

A thread is read from its saver (`source.py`), its checkpoints are interpreted (`steps.py`), and the
events that Towpath would have recorded for them are written (`recording.py`). `threads.py` decides
which threads need that, and `items.py` copies the store.
"""
