"""Real commands that are signaled, killed, launched by others, or cut off from each other."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import assert_same_weights, metric_rows
from warm_python import WarmPython

import halfstep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
HALFSTEP = [sys.executable, "-m", "halfstep"]
ENDLESS = ["--max-steps", "1000000"]


@pytest.fixture
def start(tones, tmp_path):
    """Starts `halfstep train` on the tones. Its standard error goes to `.log`."""
    started = []

    def begin(*arguments, program=HALFSTEP, environment=(), out="run", popen=WarmPython):
        data = ["--train", tones / "train.json", "--val", tones / "val.json", "--out", tmp_path / out]
        command = [*program, "train", tones / "tiny.yaml", *data, "--accumulate", "2", "--json", *arguments]
        with (log := tmp_path / f"{len(started)}.log").open("w") as errors:
            process = popen(
                command,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**os.environ, **dict(environment)},
                start_new_session=True,
            )
        process.log = log
        started.append(process)
        return process

    yield begin
    for process in started:
        process.kill()
        process.communicate()


def wait_until(condition, *processes):
    deadline = time.monotonic() + 180
    while not condition():
        assert all(each.poll() is None for each in processes), [each.log.read_text() for each in processes]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_checkpoint(folder, *processes):
    wait_until(lambda: any(folder.glob("checkpoints/step-*")), *processes)


def children(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_stops_all_processes_and_no_second_run_gets_in(start, train, tmp_path, number):
    process = start("--devices", "2", *ENDLESS)
    wait_for_checkpoint(tmp_path / "run", process)
    with pytest.raises(halfstep.UserError, match="another run is writing"):
        train()
    os.killpg(process.pid, number)  # as a terminal or a scheduler does
    assert process.wait(30) == 128 + number
    last = metric_rows(tmp_path / "run")[-1]["step"]
    assert process.log.read_text().count(f"stopped and saved after step {last:,}.") == 1
    assert (tmp_path / "run/checkpoints/last").resolve().name == f"step-{last:08d}"
    assert "Traceback" not in process.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_process_ends_the_others_with_one_message(start, tmp_path, victim):
    process = start("--devices", "2", *ENDLESS)
    wait_for_checkpoint(tmp_path / "run", process)
    workers = children(process)
    os.kill(workers[victim], signal.SIGKILL)
    assert process.wait(30) == 1
    errors = [line for line in process.log.read_text().splitlines() if "rror" in line]
    assert len(errors) == 1 and f"process {victim} was killed by SIGKILL" in errors[0]
    assert not any(map(is_alive, workers))


@pytest.mark.slow
def test_no_process_outlives_a_killed_command(start, tmp_path):
    process = start("--devices", "2", *ENDLESS, popen=subprocess.Popen)
    wait_for_checkpoint(tmp_path / "run", process)
    workers = children(process)
    process.kill()
    wait_until(lambda: not any(map(is_alive, workers)))
    assert len(workers) == 2


def test_a_mistake_reaches_the_caller_of_several_processes(train, forked_workers):
    with pytest.raises(halfstep.UserError, match="nowhere"):
        train(devices=2, val="nowhere.json")


FAILING = """
import itertools, os
from halfstep.cli.main import main
from halfstep.tasks.asr.task import AsrTask

loss, calls = AsrTask.loss, itertools.count()
AsrTask.loss = lambda *args: 1 / 0 if os.environ["SLURM_PROCID"] == "1" and next(calls) == 3 else loss(*args)
main()
"""


@pytest.mark.slow
def test_an_error_in_one_slurm_task_is_shown_once(start):
    job = {
        "SLURM_NTASKS": "2",
        "SLURM_STEP_ID": "0",
        "SLURM_NODELIST": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    tasks = [
        start(
            program=[sys.executable, "-c", FAILING],
            environment={**job, "SLURM_PROCID": n, "SLURM_LOCALID": n},
        )
        for n in "01"
    ]
    assert [task.wait(180) for task in tasks] == [1, 1]
    logs = "".join(task.log.read_text() for task in tasks)
    assert (logs.count("ZeroDivisionError"), logs.count("Traceback")) == (1, 1)
    assert "process 1 on" in logs


@pytest.mark.slow
def test_torchrun_makes_the_same_run(start, train):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    process = start(
        "--precision", "fp64", program=[*torchrun, *meeting, "-m", "halfstep"], popen=subprocess.Popen
    )
    alone = train(out="alone", accumulate=2, precision="fp64")
    result = json.loads(process.communicate(timeout=180)[0])
    assert (process.returncode, result["devices"], result["global_batch"]) == (0, 2, 8)
    assert result["metrics"] == pytest.approx(alone.metrics, rel=1e-8)


@pytest.fixture
def hosts():
    """Two network namespaces with a cable between them, and no other connection."""
    names = [f"halfstep-{os.getpid()}-{number}" for number in range(2)]

    def ip(text):
        return subprocess.run(["ip", *text.split()], capture_output=True).returncode == 0

    try:
        if not (shutil.which("ip") and all(ip(f"netns add {name}") for name in names)):
            pytest.skip("needs iproute2 and the right to make network namespaces")
        assert ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            assert ip(f"-n {name} address add 10.99.0.{number}/24 dev cable")
            assert ip(f"-n {name} link set cable up") and ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names if shutil.which("ip") else []:
            ip(f"netns delete {name}")


@pytest.mark.slow
def test_two_hosts_make_the_same_run_and_both_end_when_one_disappears(start, train, hosts, tmp_path):
    def on_both(*arguments):
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.99.0.1", "MASTER_PORT": "29500", "LOCAL_RANK": "0"}
        settings = ["--precision", "fp64", "schedule.total_steps=8", *arguments]
        return [
            # Each has a run folder of its own, as on hosts that share no disk.
            start(
                *settings,
                program=["ip", "netns", "exec", host, *HALFSTEP],
                environment={**job, "RANK": n},
                out=n,
                popen=subprocess.Popen,
            )
            for n, host in zip("01", hosts, strict=True)
        ]

    processes = on_both(*ENDLESS)
    wait_for_checkpoint(tmp_path / "0", *processes)
    subprocess.run(["ip", "-n", hosts[1], "link", "set", "cable", "down"], check=True)
    deadline = time.monotonic() + 30
    assert [process.wait(deadline - time.monotonic()) for process in processes] == [1, 1]
    assert processes[0].log.read_text().count("error: process 1 on") == 1

    subprocess.run(["ip", "-n", hosts[1], "link", "set", "cable", "up"], check=True)
    steps = metric_rows(tmp_path / "0")[-1]["step"] + 4
    processes = on_both("--max-steps", str(steps))
    alone = train("schedule.total_steps=8", accumulate=2, precision="fp64", max_steps=steps)
    assert [process.wait(180) for process in processes] == [0, 0]
    assert json.loads(processes[0].stdout.read())["metrics"] == pytest.approx(alone.metrics, rel=1e-8)
    assert "resuming after step" in processes[0].log.read_text()
    assert not (tmp_path / "1").exists()


KILLER = """
import os, random, signal, sys, time
from pathlib import Path
import halfstep.engine.run, torch._dynamo

config, train, val, out = sys.argv[1:]
rng, checkpoints, in_saves = random.Random(0), Path(out, "checkpoints"), 0
for kill in range(21):
    # A fork is a fresh start that need not import PyTorch again.
    if not (pid := os.fork()):
        overrides = ["output.save_every_steps=2", "schedule.total_steps=100"]
        flags = dict(train=train, val=val, out=out, max_steps=10000, profile_step=0, threads=1)
        halfstep.train(config, overrides, **flags)
        os._exit(1)
    before = set(checkpoints.glob("step-*"))
    while set(checkpoints.glob("step-*")) <= before and kill % 4:  # some die before their first save
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.04))
    while kill % 2 and not any(checkpoints.glob(".step-*")):
        pass
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    in_saves += any(checkpoints.glob(".step-*"))
print(in_saves)
"""


@pytest.mark.slow
def test_a_run_that_is_killed_at_twenty_moments_ends_with_the_unbroken_runs_weights(train, tones, tmp_path):
    files = [tones / "tiny.yaml", tones / "train.json", tones / "val.json", tmp_path / "run"]
    killer = subprocess.run(
        [sys.executable, "-c", KILLER, *files], capture_output=True, text=True, timeout=400
    )
    assert killer.returncode == 0, killer.stderr
    assert int(killer.stdout) >= 3 and "warning: the checkpoint" not in killer.stderr
    steps = metric_rows(tmp_path / "run")[-1]["step"] + 3
    broken, unbroken = (
        train("schedule.total_steps=100", out=out, max_steps=steps) for out in ("run", "other")
    )
    assert_same_weights(broken.model, unbroken.model)
    assert [row["loss"] for row in metric_rows(broken.folder)] == [
        row["loss"] for row in metric_rows(unbroken.folder)
    ]


@pytest.mark.slow
def test_a_full_disk_loses_nothing_earlier(train, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        train("trainer.max_time=0.001", out="disk/run")
        with pytest.raises(OSError), (disk / "ballast").open("wb") as ballast:
            ballast.write(bytes(1 << 22))
        for room in (0, 30_000):  # too little for a line of metrics, then for a checkpoint
            os.truncate(disk / "ballast", (disk / "ballast").stat().st_size - room)
            with pytest.raises(halfstep.TrainingError, match=r"No space left.*Make room"):
                train(out="disk/run")
        (disk / "ballast").unlink()
        assert_same_weights(train(out="disk/run").model, train().model)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
