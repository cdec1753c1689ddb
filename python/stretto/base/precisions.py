"""The kinds of arithmetic that `precision` names, and the types in which a model may be loaded."""

PRECISIONS = ("exact", "fast", "int8")
DTYPES = ("float32", "bfloat16", "float16")
