"""Rebuilding a lost or damaged master.

`scan` the folder; take one of the master's `copies`, or else `infer` each set and `assemble` them; `recover`
what the manifest does not hold; then `rebuild` the file.
"""
