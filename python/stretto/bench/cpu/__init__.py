"""`stretto bench cpu`: today's models against eager on this CPU, and what falls short of the targets.

`schedule` starts a process for each model, which runs `measure`. `summary` judges the results by `targets`,
and `table`, `page` and `chart` show them.
"""
