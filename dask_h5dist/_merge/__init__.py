"""Merging a store into one file: `start`, `plan`, then `copy` for all partitions in parallel, then `finish`.

Every step may be run again, after a retry or a kill, and does no harm.
"""
