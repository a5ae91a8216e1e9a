"""A shuffle in two passes through the disk.

`listing`, `inventory` and `extras` find what is to be shuffled. `job` plans the work. `columns` and `runs`
are the first pass; `buckets` and the outputs, `shards` and `stores`, are the second. `peers` lets
unrelated processes share both.
"""
