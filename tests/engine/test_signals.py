"""Ending a process that hangs."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from halfstep.engine.signals import stop_requests

# As in a collective operation, the main thread waits in C, where Python runs no handler.
HANGS = """
import ctypes
from halfstep.engine import signals
signals._DUPLICATE_SECONDS = 0.5
lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
with signals.stop_requests({}):
    lock(mutex), print(flush=True), lock(mutex)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="locks a mutex of glibc's")
@pytest.mark.parametrize(("number", "is_distributed"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_a_second_signal_ends_a_hung_process_and_a_forwarded_one_does_not(number, is_distributed):
    command = [sys.executable, "-c", HANGS.format(is_distributed)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            for pause in (0.05, 0.05, 0.6):
                time.sleep(pause)
                assert process.poll() is None
                process.send_signal(number)
            assert process.wait(10) == 128 + number and "stopped at once" in process.stderr.read()
        finally:
            process.kill()


def test_under_nohup_a_hangup_is_still_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stop_requests() as stop:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert stop.by is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pipe", "terminal", "never open"])
def test_a_run_outlives_its_standard_error(kind, tones, tmp_path):
    command = [
        sys.executable,
        "-m",
        "halfstep",
        "train",
        tones / "tiny.yaml",
        "--train",
        tones / "train.json",
    ]
    command += ["--out", tmp_path, "--json"]
    reader, writer = os.openpty() if kind == "terminal" else os.pipe()
    if kind == "never open":
        command = ["sh", "-c", 'exec "$@" 2>&-', "sh", *command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=writer) as process:
        os.close(writer)
        os.read(reader, 1)  # the first message
        os.close(reader)
        output = process.stdout.read()
    assert process.returncode == 0 and json.loads(output)["steps"] == 8
