"""European XFEL runs, under the names that EXtra-data uses, decompressed on all cores.

Examples
--------
>>> from extra_data.tests.make_examples import make_fxe_da_file
>>> make_fxe_da_file("RAW-R0001-DA01-S00000.h5")
>>> run = h5d.xfel.open_run(".")
>>> energy = run["SA1_XTD2_XGM/DOOCS/MAIN:output", "data.intensityTD"]
>>> energy[h5d.xfel.by_id[10002:10005]].xarray().trainId.values
array([10002, 10003, 10004], dtype=uint64)
"""

from dask_h5dist.xfel._finding import is_run
from dask_h5dist.xfel._key import KeyData
from dask_h5dist.xfel._run import Run, open_run
from dask_h5dist.xfel._source import SourceData
from dask_h5dist.xfel._trains import by_id, by_index

__all__ = ["KeyData", "Run", "SourceData", "by_id", "by_index", "is_run", "open_run"]
