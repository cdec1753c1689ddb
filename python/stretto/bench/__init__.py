"""`stretto bench`: Stretto and its peers on the same weights, inputs and threads.

`schedule` starts one `worker` process at a time, a worker drives one of the `engines`, and
`summary` turns the samples into the document that `table` and `chart` show.
"""
