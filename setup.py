"""The compiled kernel. The package installs without it where it cannot be built."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# Free-threaded Python has no stable ABI, and setuptools would refuse the whole install for asking for it.
has_stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernel = Extension(
    "dask_h5dist._codecs._kernel",
    sources=sorted(glob("dask_h5dist/_codecs/c/*.c")),
    depends=sorted(glob("dask_h5dist/_codecs/c/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if has_stable_abi else [],
    # Without the last, GCC 12 for Arm takes an address of its own making for null, and drops a function's
    # stores.
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-fvisibility=hidden", "-fno-delete-null-pointer-checks"],
    py_limited_api=has_stable_abi,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}} if has_stable_abi else {})
