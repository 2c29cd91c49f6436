"""Machines that freeze, go and come back. The machines are network namespaces that share no output folder."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import pytest

from ds_toolkit.distributed import watchdog
from ds_toolkit.distributed.launch import free_port
from tests.support import fault_injection, object_store, reference, tiny
from tests.support.ranks import ROOT, flags, read_json, read_lines, shell, started, toolkit

pytestmark = pytest.mark.slow

ADDRESSES = {"services": "10.78.0.1", "a": "10.78.0.2", "b": "10.78.0.3"}
STEPS = 400
# torchrun's store must outlive the workers, so it runs by itself.
RENDEZVOUS_STORE = (
    "import time, torch.distributed as d; s = d.TCPStore('0.0.0.0', 29400, is_master=True); time.sleep(1e6)"
)
# A step takes a while, as a real one does, until the file exists.
SLOW_TRAINING = """
import os, time
from ds_toolkit.cli.main import entry
from ds_toolkit.train.trainer import StepTrainer

step = StepTrainer.training_step
StepTrainer.training_step = lambda *given: time.sleep(0 if os.path.exists({hurry!r}) else 0.5) or step(*given)
entry()
"""


def _freeze_for(seconds):
    subprocess.Popen(["sh", "-c", f"kill -STOP {os.getpid()}; sleep {seconds}; kill -CONT {os.getpid()}"]).wait()


def _silent_in_step_2(rank, seconds):
    watchdog._SILENT_SECONDS, watchdog._BEAT_SECONDS = 2, 0.2
    fault_injection.in_step(2, rank, _freeze_for, seconds)


@pytest.mark.alone
@pytest.mark.exhaustive
@pytest.mark.parametrize("rank", [0, 1])
def test_a_silent_rank_is_named_and_the_run_goes_on_when_it_wakes(rank, job):
    result = toolkit("train", ranks=2, inject=partial(_silent_in_step_2, rank, 5), **job()[0]).succeeded()
    assert result.err.count("has been silent") == 1 and f"note: Rank {rank} on" in result.err


@pytest.mark.exhaustive
def test_an_elastic_torchrun_that_would_hang_is_warned_of(job):
    launcher = (
        f"torchrun --nnodes 1:2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{free_port()} --local_addr 127.0.0.1"
    )
    words = [*launcher.split(), "--rdzv_conf", "last_call_timeout=1", "train.py", *flags(**job()[0])]
    assert "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in shell(*words).succeeded().out


@pytest.fixture
def network():
    """Three namespaces on one bridge. Returns the words that run a command in each."""
    names = {role: f"ds-toolkit-{os.getpid()}-{role}" for role in ADDRESSES}

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    with ExitStack() as undo:
        try:
            for name in names.values():
                ip(f"netns add {name}")
                undo.callback(ip, f"netns delete {name}")
            ip(f"-n {names['services']} link add cable type bridge")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces and bridges")
        for role in "ab":
            ip(f"-n {names['services']} link add to-{role} type veth peer name cable netns {names[role]}")
            ip(f"-n {names['services']} link set to-{role} master cable up")
        for role, name in names.items():
            ip(f"-n {name} address add {ADDRESSES[role]}/24 dev cable")
            for device in ("lo", "cable"):
                ip(f"-n {name} link set {device} up")
        yield {role: ["ip", "netns", "exec", name] for role, name in names.items()}


@pytest.mark.alone
@pytest.mark.exhaustive
@pytest.mark.skipif(not object_store.WEED.exists(), reason="needs SeaweedFS: run `make seaweedfs`")
def test_each_host_goes_and_comes_back_and_the_model_is_the_same(network, job, tmp_path):
    values, _ = job()
    # The global batch is left to the first launch, which has two ranks.
    values |= {"max_steps": STEPS, "global_batch_size": None, "per_device_train_batch_size": 2, "use_cpu": True}
    values |= {"save_strategy": "steps", "save_steps": 5, "save_total_limit": 2, "learning_rate": 1e-4}
    toolkit("train", **values | {"global_batch_size": 4, "save_strategy": "no"}).succeeded()
    url, services = f"s3://{object_store.BUCKET}/elastic", ADDRESSES["services"]
    (tmp_path / "slow.py").write_text(SLOW_TRAINING.format(hurry=str(tmp_path / "hurry")))

    with ExitStack() as stack:
        port = stack.enter_context(object_store.serving(tmp_path / "store", services, network["services"]))
        access = object_store.environment(port, services)
        stack.enter_context(started(*network["services"], sys.executable, "-c", RENDEZVOUS_STORE))

        def start(host):
            (disk := tmp_path / f"{host}-{time.monotonic_ns()}").mkdir()
            launcher = f"-m torch.distributed.run --nnodes 1:2 --max_restarts 100 --local_addr {ADDRESSES[host]}"
            launcher += f" --rdzv_backend c10d --rdzv_endpoint {services}:29400 --rdzv_id elastic --rdzv_conf"
            launcher += " is_host=false,last_call_timeout=5,keep_alive_interval=2,join_timeout=120"
            words = [
                sys.executable,
                *launcher.split(),
                tmp_path / "slow.py",
                "train",
                *flags(**values | {"output_dir": url}),
            ]
            own = {"TMPDIR": str(disk), "HF_DATASETS_CACHE": str(disk), "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
            own["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            logged = ["sh", "-c", f'exec "$@" >> {tmp_path / host}.log 2>&1', "sh"]
            return stack.enter_context(started(*logged, *network[host], *words, cwd=disk, environment=access | own))

        def in_store(code):
            script = f"from tests.support.object_store import *; {code}"
            command = [*network["services"], sys.executable, "-c", script]
            return subprocess.run(command, env=os.environ | access, capture_output=True, text=True, check=True).stdout

        def wait_for_checkpoint_by(ranks):
            """Wait until this many ranks have written a checkpoint, after the one that is newest now."""
            found = json.loads(in_store(f"print(next_checkpoint_by({ranks}, {url!r}))"))
            print(f"{time.monotonic() - began:.0f} s: step {found} by {ranks}")

        def signal_host(host, number):
            for process in (hosts[host], *hosts[host].children(recursive=True)):
                process.send_signal(number)

        began, hosts = time.monotonic(), {host: start(host) for host in "ab"}
        wait_for_checkpoint_by(2)
        # torchrun orders the hosts by address, so "a" has rank 0.
        for host in "ab":
            signal_host(host, signal.SIGKILL)
            wait_for_checkpoint_by(1)
            hosts[host] = start(host)
            wait_for_checkpoint_by(2)
        signal_host("a", signal.SIGSTOP)
        wait_for_checkpoint_by(1)
        signal_host("a", signal.SIGCONT)
        wait_for_checkpoint_by(2)
        (tmp_path / "hurry").touch()
        assert [process.wait(300) for process in hosts.values()] == [0, 0]
        in_store(f"fetch({url!r}, {str(tmp_path / 'fetched')!r})")

    found, expected = tmp_path / "fetched", values["output_dir"]
    assert "Rank 0 on" in (tmp_path / "b.log").read_text().partition("has been silent")[0][-100:]
    assert [line["step"] for line in read_lines(found / "metrics.jsonl")] == [*range(1, STEPS + 1)]
    distance = reference.distance(*(reference.weights(tiny.load(folder)) for folder in (found, expected)))
    print(distance, read_json(found / "run.json")["goodput"])
    assert distance < 1e-4 and read_json(found / "run.json")["goodput"]["launches"] == 7
