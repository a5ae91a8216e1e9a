"""What the tests do in processes of their own. Each starts in the folder that it is given."""

import itertools
import os
import resource
import signal
import sys

from click.testing import CliRunner

import dask_h5dist as h5d
from dask_h5dist import shuffle
from dask_h5dist._cli import main
from dask_h5dist._shuffle.peers import Peers


def killed_at(folder, step, out, options):
    """Be killed just before one of the steps that change a name on disk."""
    os.chdir(folder)
    steps = itertools.count()

    def watch(event, args):
        changes = event in ("os.rename", "os.link", "os.remove") and ".claims" not in str(args[1])
        if changes and os.path.lexists(args[0]) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    shuffle("in", out, **options)


def killed_waiting(folder, options):
    os.chdir(folder)
    wait = Peers.wait
    Peers.wait = lambda self, late: os.kill(os.getpid(), signal.SIGKILL) if late() else wait(self, late)
    shuffle("in", "out", **options)


def limited(folder, kind, limit, inputs, out, options):
    """Shuffle under a resource limit; return the message if the file system refuses."""
    os.chdir(folder)
    resource.setrlimit(kind, (limit, limit))
    try:
        shuffle(inputs, out, **options)
    except h5d.WriteError as error:
        return str(error)


def command(folder, *args):
    os.chdir(folder)
    result = CliRunner().invoke(main, ["shuffle", *map(str, args)])
    return result.exit_code, result.output
