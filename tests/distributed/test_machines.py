"""Several machines, as network namespaces joined by a cable of their own, and the launchers of clusters."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack
from functools import partial

import pytest

from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed.launch import free_port, join_world
from tests.support import fault_injection, reference
from tests.support.parity import shipped_config
from tests.support.ranks import (
    ROOT,
    finished,
    flags,
    on_ranks,
    read_json,
    read_lines,
    shell,
    started,
    toolkit,
    wait_for,
)

pytestmark = pytest.mark.slow

FIRST, SECOND, CABLE = "10.77.0.1", "10.77.0.2", "cable"
NETWORK = {"MASTER_ADDR": FIRST, "OMP_NUM_THREADS": "1"}


@pytest.fixture
def hosts():
    names = [f"ds-toolkit-{os.getpid()}-{number}" for number in range(2)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    with ExitStack() as undo:
        try:
            for name in names:
                ip(f"netns add {name}")
                undo.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add {CABLE} type veth peer name {CABLE} netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for name, address in zip(names, (FIRST, SECOND), strict=True):
            ip(f"-n {name} address add {address}/24 dev {CABLE}")
            for device in ("lo", CABLE):
                ip(f"-n {name} link set {device} up")
        yield names


def on_both(hosts, launcher, values):
    with ExitStack() as stack:
        commands = [
            ["ip", "netns", "exec", host, *launcher.split(), "--node_rank", number, "train.py", *flags(**values)]
            for number, host in enumerate(hosts)
        ]
        for process in [stack.enter_context(started(*words, environment=NETWORK)) for words in commands]:
            finished(process).succeeded()


@pytest.mark.exhaustive
def test_two_hosts_train_save_and_resume(hosts, job, tmp_path):
    """Under torchrun, and then under `deepspeed` with a hostfile and another strategy."""
    values, rows = job()
    values |= {"use_cpu": True, "save_strategy": "steps", "save_steps": 4}
    on_both(hosts, f"torchrun --nnodes 2 --master_addr {FIRST}", values | {"strategy": "zero3"})
    (tmp_path / "hostfile").write_text(f"{FIRST} slots=1\n{SECOND} slots=1\n")
    values |= {"resume_from_checkpoint": values["output_dir"] / "checkpoint-4", "output_dir": tmp_path / "again"}
    launcher = f"deepspeed --hostfile {tmp_path / 'hostfile'} --no_ssh --master_addr {FIRST}"
    on_both(hosts, launcher, values | {"strategy": "pipeline"})
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)
    record = read_json(values["output_dir"] / "run.json")
    assert (record["world_size"], record["training"]["steps"]) == (2, 2)


@pytest.mark.exhaustive
@pytest.mark.alone
def test_zero3_on_eight_ranks_of_two_hosts(hosts, job, tmp_path):
    """Most ranks have one row in a step, and seven have none in the last."""
    values, rows = job()
    values |= {"use_cpu": True, "deepspeed": shipped_config("zero3", tmp_path), "save_strategy": "epoch"}
    on_both(hosts, f"torchrun --nnodes 2 --nproc_per_node 4 --master_addr {FIRST}", values)
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)
    assert read_json(values["output_dir"] / "run.json")["world_size"] == 8


def _say_interface(hosts, master_of_first, given):
    fault_injection.on_own_machine(hosts)
    if os.environ["RANK"] == "0":
        os.environ["MASTER_ADDR"] = master_of_first
    if given:
        os.environ["GLOO_SOCKET_IFNAME"] = given
    world = join_world(Settings(use_cpu=True), PRESETS["ddp"])
    found = world.gather(os.environ["GLOO_SOCKET_IFNAME"])
    if world.is_main:
        print(*found)
    world.barrier()


@pytest.mark.parametrize(
    ("master_of_first", "given"), [(FIRST, None), ("127.0.1.1", None), (FIRST, f"{CABLE},{CABLE}")]
)
def test_gloo_takes_the_interface_between_the_hosts(master_of_first, given, hosts):
    """In a namespace, gloo's own choice is loopback. On Debian, the first host's own name stands for 127.0.1.1."""
    result = on_ranks(_say_interface, [hosts, master_of_first, given], 2, 30, NETWORK).succeeded()
    assert result.out.splitlines()[-1].split() == [given or CABLE] * 2


@pytest.mark.exhaustive
def test_hosts_with_separate_folders_are_refused_before_training(hosts, job, tmp_path):
    folders = [tmp_path / name for name in hosts]
    for folder in folders:
        folder.mkdir()
    apart = partial(fault_injection.on_own_machine, hosts, folders)
    result = toolkit("train", ranks=2, environment=NETWORK, inject=apart, **job()[0] | {"output_dir": "out"})
    result.refused("Rank 1", "all machines share")
    assert not [path for folder in folders for path in folder.iterdir()]


@pytest.mark.exhaustive
@pytest.mark.alone
def test_a_lost_machine_ends_the_run_on_both(hosts, job):
    """Nothing closes a connection here, so gloo alone would wait for half an hour."""
    cut = partial(
        fault_injection.on_own_machine,
        hosts,
        None,
        partial(fault_injection.in_step, 2, 1, fault_injection.cut_the_cable, CABLE),
    )
    result = toolkit("train", ranks=2, environment=NETWORK, inject=cut, **job()[0])
    assert result.status == 1 and "Traceback" not in result.err
    assert all(f"Rank {rank} died without a word, or its machine cannot be reached" in result.err for rank in (0, 1))


@pytest.mark.exhaustive
@pytest.mark.alone
def test_torchrun_restarts_resume_by_themselves(job, tmp_path):
    """With no flag for it, and no folder named."""
    values, _ = job()
    values |= {"use_cpu": True, "output_dir": None, "max_steps": 40, "save_strategy": "steps", "save_steps": 5}
    launcher = f"torchrun --nproc_per_node 2 --max_restarts 1 --master_addr 127.0.0.1 --master_port {free_port()}"
    folder = tmp_path / "runs" / f"{values['model_name_or_path'].name}-1"
    with started(*launcher.split(), ROOT / "train.py", *flags(**values), cwd=tmp_path) as process:
        wait_for(folder / "checkpoint-5", process)
        process.children()[-1].kill()
        assert "Resuming from" in finished(process).succeeded().out
    assert list(folder.parent.iterdir()) == [folder] and read_json(folder / "run.json")["training"]["steps"] <= 35
    assert [line["step"] for line in read_lines(folder / "metrics.jsonl")] == list(range(1, 41))


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
@pytest.mark.exhaustive
def test_mpirun(job):
    values, rows = job()
    launcher = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "-np",
        "2",
        "python",
        "train.py",
    ]
    options = flags(strategy="zero2", use_cpu=True, **values)
    shell(*launcher, *options, environment={"MASTER_PORT": str(free_port())}).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)
    assert read_json(values["output_dir"] / "run.json")["world_size"] == 2


@pytest.mark.exhaustive
def test_a_port_in_use_is_named(job):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = str(other.getsockname()[1])
        result = toolkit("train", strategy="zero2", environment={"MASTER_PORT": port}, **job()[0])
    result.refused(f"port {port}, which another program is using", "--master_port")


def test_the_variables_of_srun(job):
    values, rows = job()
    toolkit("train", ranks=2, strategy="zero3", inject=fault_injection.as_slurm_task, **values).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)
    assert read_json(values["output_dir"] / "run.json")["world_size"] == 2
