"""A temporary Slurm cluster on loopback, with its own configuration, munge key and ports."""

import getpass
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

NODES = ("n1", "n2")
CONFIGURATION = """
ClusterName=afrislm
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,sched_min_interval=100000,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=2
MessageTimeout=60
BatchStartTimeout=300
MinJobAge=3600
MaxArraySize=2
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1 RealMemory=100000 Gres=gpu:1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1 RealMemory=100000 Gres=gpu:1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""
# Slurm requires a device file for each GPU, and only passes its number on.
DEVICES = "NodeName=n1 Name=gpu File=/dev/null\nNodeName=n2 Name=gpu File=/dev/zero\n"


def read_stdout(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def wait_until(predicate, description, timeout_seconds=600):
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still waiting for {description}"
        time.sleep(0.3)
    return result


def list_queue(fields="%j"):
    return read_stdout("squeue", "--noheader", "--array", f"--format={fields}").splitlines()


def wait_for_empty_queue():
    wait_until(lambda: not list_queue(), "an empty queue")


@contextmanager
def hold_jobs():
    """Jobs that are submitted in the block start after it."""
    subprocess.run(["scontrol", "update", "PartitionName=main", "State=DOWN"], check=True)
    try:
        yield
    finally:
        subprocess.run(["scontrol", "update", "PartitionName=main", "State=UP"], check=True)


def cancel_all_jobs():
    read_stdout("scancel", "--partition=main")
    wait_for_empty_queue()


def _find_free_ports(count):
    """Ports below the ephemeral range, which another test could be assigned before Slurm has started."""
    ports = []
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
    return ports[:count]


def _find_program(name):
    report_missing = pytest.fail if os.environ.get("CI_REQUIRE_TOOLS") == "1" else pytest.skip
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or report_missing(
        f"needs Slurm's {name}: run .ci/slurm"
    )


@contextmanager
def _run_daemon(directory, name, *arguments):
    with (directory / "daemons.log").open("a") as log:
        process = subprocess.Popen([_find_program(name), *arguments], stdout=log, stderr=log)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def start_cluster():
    for name in ("munged", "slurmctld", "slurmd", "sbatch"):
        _find_program(name)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))  # short, for its sockets
        for name in ("state", *NODES):
            (directory / name).mkdir()
        values = {
            "host": socket.gethostname().partition(".")[0],
            "user": getpass.getuser(),
            "ports": _find_free_ports(3),
        }
        (directory / "slurm.conf").write_text(CONFIGURATION.format(directory=directory, **values))
        (directory / "gres.conf").write_text(DEVICES)
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(directory / "slurm.conf"))
        files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(
            _run_daemon(directory, "munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files)
        )
        wait_until((directory / "munge.socket").exists, "munge", 300)
        stack.enter_context(_run_daemon(directory, "slurmctld", "-D", "-i"))
        for node in NODES:
            stack.enter_context(_run_daemon(directory, "slurmd", "-D", "-N", node))
        try:
            wait_until(
                lambda: read_stdout("sinfo", "-h", "-p", "main", "-o", "%D %T").split() == ["2", "idle"], "nodes", 300
            )
        except AssertionError:
            pytest.fail(f"Slurm did not start:\n{(directory / 'daemons.log').read_text()[-3000:]}")
        stack.callback(cancel_all_jobs)
        yield
