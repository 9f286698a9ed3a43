"""Builds each ``ext/FOLDER/NAME.pyx`` into ``iotpool._core.FOLDER.NAME``."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# Cython finds a .pxd by its module's dotted name, so give ext/ that name.
IMPORT_ROOT = Path("build/cimport")
PACKAGE = IMPORT_ROOT / "iotpool" / "_core"
PACKAGE.parent.mkdir(parents=True, exist_ok=True)
if not PACKAGE.is_symlink():
    PACKAGE.symlink_to("../../../ext")

# Unlike CFLAGS, these come last, and so win. scripts/instrument.sh uses them.
MORE_FLAGS = os.environ.get("IOTPOOL_CFLAGS", "").split()

extensions = [
    Extension(
        f"iotpool._core.{source.parent.name}.{source.stem}",
        [str(source)],
        include_dirs=["ext"],
        depends=[str(header) for header in Path("ext").glob("*/*.h")],
        extra_compile_args=["-std=gnu11", "-O3", "-g0", "-Wall", "-Wextra", *MORE_FLAGS],
    )
    for source in sorted(Path("ext").glob("*/*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=[str(IMPORT_ROOT)],
        compiler_directives={
            "language_level": 3,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
            "freethreading_compatible": True,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
