"""A source that counts its work, and can stop."""

import secrets

import dask.array as da


class Counted:
    """`array` notes in `blocks` each block that it computes, and fails once it has made `limit`."""

    def __init__(self, values, size, limit=None):
        self.blocks, self.limit = [], limit
        plain = da.from_array(values, chunks={0: size})
        self.array = plain.map_blocks(self._compute, meta=plain._meta, name=f"counted-{secrets.token_hex(4)}")

    def __dask_tokenize__(self):
        return id(self)

    def _compute(self, block, block_id=None):
        if len(self.blocks) == self.limit:
            raise RuntimeError("stopped")
        self.blocks.append(block_id[0])
        return block

    def restart(self):
        self.blocks, self.limit = [], None
