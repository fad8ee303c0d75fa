"""Random whole programs, each compared with the same program on full logits.

A fault in differentiation often needs two calls, or a transform round another, so tests of one call miss it.

    inputs.py     The arrays that every program reads.
    functions.py  The tables of heads and public functions, each beside its plain formula. Extend these.
    syntax.py     A program as a tree, which prints as Python that can be pasted into a test.
    draw.py       Random programs, and the rules that say which ones are valid.
    execute.py    A program run under JAX's real transforms.
    meaning.py    Its right result, from plain formulas and Python loops on one device.
    check.py      The comparison of the two, and the shrinking of a failure.

`python -m tests.programs --help` describes the long run.
"""
