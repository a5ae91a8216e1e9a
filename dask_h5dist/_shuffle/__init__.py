"""A shuffle by way of scratch files.

`plan` checks the inputs and plans the work, and `graph` runs it. `columns` and `scatter` write the
scratch files; `gather` and the outputs, `to_store` and `to_shards`, are the last pass. `peers` lets unrelated
processes share every pass.
"""
