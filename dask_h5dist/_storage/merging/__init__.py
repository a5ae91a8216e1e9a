"""Merging partitions into one file: `start`, `plan`, then `copy` side by side, then `conclude`.

Every step may be run again, after a retry or a kill, and does no harm.
"""
