"""The data that outlives a thread: the long-term store, and the node cache.

`base.py` is the store's interface, `row_store.py` its logic, and `memory.py` and `sql.py` keep its
rows. `cache.py` is the node cache, which shares nothing with the store but the codec.
"""
