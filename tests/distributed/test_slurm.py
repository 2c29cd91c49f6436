"""examples/train.slurm under a real SLURM, whose one node is this machine. It runs in a network namespace."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from tests.support.ranks import ROOT, flags, read_lines, started

pytestmark = [
    pytest.mark.slow,
    pytest.mark.alone,
    pytest.mark.exhaustive,
    pytest.mark.skipif(
        not shutil.which("slurmctld") or os.geteuid(), reason="needs root, slurmctld, slurmd and sbatch"
    ),
]

CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
"""


def test_a_job_saves_before_its_time_limit_and_goes_on_after_its_requeue(job, tmp_path):
    config = tmp_path / "slurm.conf"
    config.write_text(CONFIG.format(host=socket.gethostname(), user=getpass.getuser(), folder=tmp_path))
    # Nothing here uses cgroups, and the plugin for version 1 then leaves them alone.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (tmp_path / "spool").mkdir()
    for name in (".venv", "train.py", "ds_configs"):
        (tmp_path / name).symlink_to(ROOT / name)
    namespace, variables = f"ds-toolkit-{os.getpid()}-slurm", {"SLURM_CONF": str(config), "OMP_NUM_THREADS": "1"}
    inside, log = ["ip", "netns", "exec", namespace], tmp_path / "slurm-1.out"

    def run(*words):
        subprocess.run([*map(str, words)], cwd=tmp_path, env=os.environ | variables, check=True)

    def end_all_inside():
        # A job's processes are no children of the daemons. Only this test has put any into the namespace.
        for pid in subprocess.check_output(["ip", "netns", "pids", namespace]).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    with ExitStack() as stack:
        run("ip", "netns", "add", namespace)
        stack.callback(run, "ip", "netns", "delete", namespace)
        # SLURM resolves no address on a machine that has only loopback.
        for words in (
            "link set lo up",
            "link add own type bridge",
            "address add 10.79.0.1/24 dev own",
            "link set own up",
        ):
            run("ip", "-n", namespace, *words.split())
        commands = (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"])
        daemons = [stack.enter_context(started(*inside, *words, environment=variables)) for words in commands]
        values = {name: job()[0][name] for name in ("model_name_or_path", "train_file", "logging_steps")}
        request = "--nodes=1 --ntasks-per-node=2 --gpus-per-node=0 --cpus-per-task=1 --time=2 --signal=USR1@60"
        script = [ROOT / "examples" / "train.slurm", *flags(**values, max_steps=10**6, use_cpu=True)]
        run(*inside, "sbatch", *request.split(), *script)
        stack.callback(end_all_inside)
        began = time.monotonic()
        while not (log.exists() and "loss" in log.read_text().partition("Resuming from")[2]):
            assert all(daemon.poll() is None for daemon in daemons), (tmp_path / "slurmd.log").read_text()
            assert time.monotonic() - began < (240 if log.exists() else 20)
            assert not log.exists() or "\nerror: " not in log.read_text(), log.read_text()
            time.sleep(1)

    shown = log.read_text()
    assert "Job step aborted" not in shown.partition("Resuming from")[0]
    saved = int(shown.partition("stopped: at step ")[2].partition(".")[0])
    assert f"Resuming from runs/job-1/checkpoint-{saved}, written under zero3 on 2 ranks" in shown
    steps = [line["step"] for line in read_lines(tmp_path / "runs" / "job-1" / "metrics.jsonl")]
    assert steps == [*range(1, len(steps) + 1)] and len(steps) > saved
