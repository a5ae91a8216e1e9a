"""A shuffle in two passes through the disk.

`plan` checks the inputs and plans the work, and `graph` runs it. `columns` and `scatter` are the first pass;
`gather` and the outputs, `to_store` and `to_shards`, are the second. `peers` lets unrelated processes share
both.
"""
