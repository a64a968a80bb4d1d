"""The recipes of the oracle's guide that need PyTorch, JAX or a C compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import ROOT, blocks, write_recipes


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_python_recipes(tmp_path, library):
    write_recipes(tmp_path)
    command = [sys.executable, "-m", "pytest", f"test_{library}_kernel.py"]
    subprocess.run(command, cwd=tmp_path, check=True)


def test_the_c_recipe(tmp_path):
    shutil.copy(ROOT / "tests/peers/attention.c", tmp_path)
    (script,) = blocks(ROOT / "docs/oracle.md", "bash")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert "PASSED" in subprocess.check_output(
        ["bash", "-ec", script], cwd=tmp_path, env=env, text=True
    )
