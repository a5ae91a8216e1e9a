"""The compiled kernel. The package installs without it where it cannot be built."""

from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "dask_h5dist._codecs._kernel",
    sources=sorted(glob("dask_h5dist/_codecs/c/*.c")),
    depends=sorted(glob("dask_h5dist/_codecs/c/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
