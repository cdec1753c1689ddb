"""`stretto bench products`: each distinct large product of real models, in Stretto's kernel and oneDNN's.

`shapes` finds them, `rivals` makes each side's calls, and `measure` times those in turns.
"""
