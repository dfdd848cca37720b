"""The switch for the short cuts that Towpath takes for speed.

A short cut is a quicker way through a common case, which must give just what the general way
gives. Each one looks at this switch when a flow is compiled or a run is opened, and the tests run
the same programs with it on and off.
"""

are_on = True
