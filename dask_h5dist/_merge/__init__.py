"""Merging a store into one file: `start`, `survey`, `plan`, `copy` and `finish`.

`survey` and `copy` have a task for each partition. Every step may be run again, after a retry or a kill, and
does no harm. A merge into a bucket takes the steps of `upload` instead, and a `plain` one is `to_netcdf`.
"""
