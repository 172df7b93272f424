"""Compiles the tuned kernels into the wheel, if there is a C compiler. Everything else is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
import types
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SOURCE = Path(__file__).resolve().parent / "src/lampwork"


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        # The package's own __init__ needs dependencies, which are not installed yet.
        sys.modules["lampwork"] = types.ModuleType("lampwork")
        sys.modules["lampwork"].__path__ = [str(SOURCE)]
        from lampwork.targets.cpu import instruction_sets, prebuilt

        if self.editable_mode:
            package, targets = SOURCE, instruction_sets.runnable_instruction_sets()[:1]
        else:
            package = Path(self.build_lib, "lampwork")
            targets = [one for one in instruction_sets.instruction_sets_of_this_architecture() if one.architecture]
        try:
            prebuilt.build(package, shlex.split(os.environ.get("CC") or "cc"), targets)
        except (OSError, subprocess.CalledProcessError) as error:
            self.warn(f"the kernels will be compiled when they are first used, because: {error}")


setup(cmdclass={"build_py": BuildWithKernels})
