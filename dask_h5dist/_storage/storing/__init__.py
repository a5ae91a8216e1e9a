"""Writing a store, in each mode: `start` or `resume` gives a `job`, and tasks fill its `slots`.

A job that changes a store all at once (an overwrite, an append, a source of unknown length) is *staged*.
One of the `plans` records it, and its partitions are written under staged names. One rename of the master
is its `commit`. To `settle` is then to give them their usual names by hard links, and to remove the files of
a replaced store. The master names existing files at every step, so a kill at any point leaves a valid store.
"""
