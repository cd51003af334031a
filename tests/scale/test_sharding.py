"""Several devices and several processes, each in a fresh JAX; see on_a_mesh.py for the checks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def run_together(*arguments):
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.scale.on_a_mesh"]
    # Loopback is not to go through a proxy.
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, *args], cwd=root, env=env) for args in arguments]
    try:
        return [process.wait(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.long
def test_four_devices():
    assert run_together([]) == [0]


@pytest.mark.long
def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    assert run_together([port, "0"], [port, "1"]) == [0, 0]
