"""The exact codec: a value comes back equal and of the same type, or it is not written.

Plain data is plain MessagePack. Anything else is split into parts by its `Form`, and stored as
an extension that holds the form's tag and the parts. Stored data picks among a fixed list of
forms, and among classes that the program has already imported. It never names code to run.
"""
