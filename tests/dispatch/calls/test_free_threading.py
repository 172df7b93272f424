"""On a Python without the GIL, Lampwork neither crashes nor has the GIL turned on."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")


@pytest.mark.parametrize("scene", ["calls", "changes", "recompiles", "tables"])
def test_four_threads(scene):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    command = [sys.executable, "-Xfaulthandler", Path(__file__).with_name("threaded_calls.py"), scene]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
