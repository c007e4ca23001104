"""What pyproject.toml cannot say: five folders make one package, with three C extensions."""

import runpy
import sysconfig
from pathlib import Path

import numpy
from setuptools import Extension, setup

FOLDERS = {
    "framefuse": "api",
    "framefuse.backends": "backends",
    "framefuse.graph": "graph",
    "framefuse.runtime": "runtime",
    "framefuse.tracer": "tracer",
}
EXTENSIONS = {
    "framefuse.runtime._cuda": "runtime/cuda",
    "framefuse.runtime._dispatch": "runtime/dispatch",
    "framefuse.runtime._engine": "runtime/engine",
}


def packages():
    return [
        ".".join((package, *marker.parent.relative_to(folder).parts))
        for package, folder in FOLDERS.items()
        for marker in sorted(Path(folder).rglob("__init__.py"))
    ]


def extensions():
    return [
        Extension(
            name,
            sources=sources,
            depends=sorted(map(str, Path(folder).glob("*.h"))),
            include_dirs=[numpy.get_include()],
            define_macros=[
                ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
                ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
            ],
            extra_compile_args=[
                "-std=gnu11",
                "-O2",
                "-fno-strict-aliasing",
                "-fvisibility=hidden",
                "-fno-plt",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
            libraries=["m"],
        )
        for name, folder in EXTENSIONS.items()
        if (sources := sorted(map(str, Path(folder).glob("*.c"))))
    ]


if sysconfig.get_config_var("Py_GIL_DISABLED"):
    raise SystemExit("framefuse does not support free-threaded Python: use a build with the GIL.")

setup(
    version=runpy.run_path("runtime/__init__.py")["VERSION"],
    packages=packages(),
    package_dir=FOLDERS,
    package_data={"": ["**/*.c", "**/*.h", "**/*.css", "*.pyi", "py.typed"]},
    include_package_data=False,
    ext_modules=extensions(),
)
