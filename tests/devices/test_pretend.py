import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no backends written in Python",
)
def test_the_main_calls_on_a_second_device_equal_the_cpus():
    """In a process of its own, since a device cannot be taken away again."""
    tests = Path(__file__).with_name("on_pretend.py")
    # `conftest.py` would seed the device's generator, which these tests watch.
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--tb=short", tests]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
