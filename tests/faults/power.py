"""The states that a power loss may leave, from a record of one call.

Only `fsync` makes anything durable. A file that has changed since its last may hold its old bytes, its new
ones, its old ones with zeros up to its new size, or some sectors of each. A name may stand for anything that
it has since its folder's last, whatever the other names do: that is harsher than any journalling file system.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tests.faults.steps import before_steps

SECTOR = 512
ABSENT = None


@dataclass(frozen=True)
class File:
    durable: bytes
    latest: bytes
    modified: int

    def synced(self):
        return replace(self, durable=self.latest)

    def after_power_loss(self, rng):
        if self.durable == self.latest:
            return self.latest
        size = len(self.latest)
        resized = self.durable.ljust(size, b"\0")[:size]
        torn = b"".join(rng.choice([resized, self.latest])[at : at + SECTOR] for at in range(0, size, SECTOR))
        return rng.choice([self.durable, self.latest, resized, torn])


@dataclass(frozen=True)
class Folder:
    possible: dict  # By name: the inodes that it may stand for, or ABSENT. The first is the durable one.
    latest: dict

    def synced(self):
        return replace(self, possible={name: (inode,) for name, inode in self.latest.items()})

    def listing(self, latest):
        possible = {
            name: tuple(dict.fromkeys([*self.possible.get(name, [ABSENT]), latest.get(name, ABSENT)]))
            for name in {**self.possible, **latest}
        }
        return Folder(possible, latest)


@dataclass(frozen=True)
class Moment:
    """The files and folders at one instant, by inode."""

    root: int
    nodes: dict

    def _tree(self, choose, inode, path=Path()):
        """The inode of every path, parents first, if each name stands for the one that is chosen."""
        tree, node = {path: inode}, self.nodes[inode]
        for name in node.possible if isinstance(node, Folder) else ():
            if (chosen := choose(node, name)) is not ABSENT:
                tree |= self._tree(choose, chosen, path / name)
        return tree

    def _random_tree(self, rng):
        """A rename is atomic, so a file that has a durable name, and has a name now, keeps one."""
        durable = self._tree(lambda folder, name: folder.possible[name][0], self.root)
        latest = self._tree(lambda folder, name: folder.latest.get(name, ABSENT), self.root)
        lasting = set(durable.values()) & set(latest.values())
        while True:
            tree = self._tree(lambda folder, name: rng.choice(folder.possible[name]), self.root)
            if lasting <= set(tree.values()):
                return tree

    def build(self, target, rng):
        """Make a folder that a power loss at this instant may have left."""
        built = {}
        for relative, inode in self._random_tree(rng).items():
            node, path = self.nodes[inode], target / relative
            if isinstance(node, Folder):
                path.mkdir()
            elif inode in built:
                os.link(built[inode], path)
            else:
                built[inode] = path
                path.write_bytes(node.after_power_loss(rng))
                os.utime(path, ns=(node.modified, node.modified))


class _Recorder:
    def __init__(self, folder, dropped):
        self.folder, self.dropped = folder, dropped
        self.nodes, self.paths, self.descriptors, self.moments = {}, {}, [], []
        self.root = self.scan(folder)
        self.nodes = {inode: node.synced() for inode, node in self.nodes.items()}

    def scan(self, path):
        status = path.stat()
        known = self.nodes.get(status.st_ino)
        if known is None:  # While it is open, no other file gets its inode.
            self.descriptors.append(os.open(path, os.O_RDONLY))
        if path.is_dir():
            latest = {child.name: self.scan(child) for child in sorted(path.iterdir())}
            node = (known or Folder({}, {})).listing(latest)
        else:
            node = File(known.durable if known else b"", path.read_bytes(), status.st_mtime_ns)
        self.nodes[status.st_ino], self.paths[status.st_ino] = node, path
        return status.st_ino

    def note(self):
        self.scan(self.folder)
        self.moments.append(Moment(self.root, dict(self.nodes)))

    def before_step(self, name, args):
        if name != "fsync":
            self.scan(self.folder)
            return
        self.note()  # Until now the possible states have only grown in number.
        inode = os.fstat(args[0]).st_ino
        if inode in self.nodes and not (self.dropped and self.paths[inode].match(self.dropped)):
            self.nodes[inode] = self.nodes[inode].synced()


def record(protocol, folder, dropped=None):
    """Make a call. Return the moment before each fsync, and that of its return.

    An fsync has no effect on a path that matches the glob `dropped`.
    """
    recorder = _Recorder(Path(folder), dropped)
    try:
        with before_steps(recorder.before_step):
            protocol.call(folder)
        recorder.note()
    finally:
        for descriptor in recorder.descriptors:
            os.close(descriptor)
    return recorder.moments
