"""Rebuilding a lost master: `scan` the folder, `infer` the manifest, then `rebuild` the file."""
