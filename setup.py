"""Builds the CPU kernels, once for each instruction set. All else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("src/halfstep/kernels/csrc")
FLAGS = [
    "-O3",
    "-std=gnu11",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-g0",
    "-fvisibility=hidden",
]
INSTRUCTION_SETS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]

setup(
    ext_modules=[
        # Plain shared libraries for ctypes. Without a compiler the install goes on without them.
        Extension(
            f"halfstep.kernels._{name}",
            sources=sorted(path.as_posix() for path in SOURCE.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCE.glob("*.h")),
            extra_compile_args=FLAGS + flags,
            libraries=["m"],
            optional=True,
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
