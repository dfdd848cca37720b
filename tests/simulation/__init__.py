"""Random flows under random faults, through the real engine, with time and threads simulated.

A seed fixes everything, so a failure can be run again. For more seeds than the tests take:

    make simulate SEEDS=100000
"""
