"""Pictures of flows, which are made with no network.

`outlines.py` turns a flow's stored shape into nodes and edges. `mermaid.py` writes those out as
they are, and `ascii.py` and `svg.py` draw them where `layout.py` puts them.
"""
