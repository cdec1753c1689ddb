"""`stretto bench attention`: each backend against its rival and the machine's limits, in one process.

A section is a module with `measure(run)`, which gives its part of the JSON, and `render(result)`.
"""
