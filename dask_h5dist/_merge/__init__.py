"""Merging a store into one file: `start`, `survey`, `plan`, `copy` and `finish`.

`survey` and `copy` have a task for each partition. Every step may be run again, after a retry or a kill, and
does no harm.
"""
