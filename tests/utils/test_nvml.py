"""Against a stand-in for the driver, which answers as NVML's reference says that it does."""

import os
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from ds_toolkit.utils import nvml

FIRST, SECOND = (torch.device("cuda", index) for index in range(2))


class Driver:
    """Three GPUs. NVML sees them all, in the bus's order, whatever CUDA is allowed to see."""

    def __init__(self):
        self.names = ["GPU-aaa", "GPU-bbb", "MIG-ccc"]
        self.processes = {name: [(1, 7), (os.getpid(), 100 + at)] for at, name in enumerate(self.names)}
        self.open, self.samples, self.failing = 0, 0, {}

    def answer(self, question, value):
        if question in self.failing:
            raise pynvml.NVMLError(self.failing[question])
        assert self.open or question == "init"
        return value

    def init(self):
        self.open += self.answer("init", 1)

    def shutdown(self):
        self.open -= 1

    def handle(self, uuid):
        if uuid not in self.names:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return self.answer("handle", uuid)

    def running(self, handle):
        return self.answer("running", [SimpleNamespace(pid=p, usedGpuMemory=n) for p, n in self.processes[handle]])

    def rates(self, handle):
        self.samples += 1
        return self.answer("rates", SimpleNamespace(gpu=20 + 40 * self.names.index(handle)))

    def cuda_properties(self, device):
        entry = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device.index]
        name = self.names[int(entry)] if entry.isdigit() else next(n for n in self.names if n.startswith(entry))
        return SimpleNamespace(uuid=name[4:])


@pytest.fixture
def driver(monkeypatch):
    fake = Driver()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", fake.cuda_properties)
    for name, function in {
        "nvmlInit": fake.init,
        "nvmlShutdown": fake.shutdown,
        "nvmlDeviceGetHandleByUUID": fake.handle,
        "nvmlDeviceGetComputeRunningProcesses": fake.running,
        "nvmlDeviceGetUtilizationRates": fake.rates,
        "nvmlSystemGetDriverVersion": lambda: fake.answer("version", "580.1"),
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    yield fake
    assert fake.open == 0


def utilisation(driver, devices):
    meter = nvml.Utilisation(devices)
    meter.start()
    while not driver.samples and meter._thread.is_alive():
        time.sleep(0.01)
    return meter.stop()


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("0,1", [100, 101]), ("1,0", [101, 100]), ("GPU-bbb,GPU-a", [101, 100]), ("MIG-ccc,0", [102, 100])],
)
def test_devices_are_found_however_they_are_remapped(visible, expected, driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [nvml.process_bytes(FIRST), nvml.process_bytes(SECOND)] == expected


def test_utilisation_is_the_mean_over_the_ranks_gpus(driver):
    assert utilisation(driver, [FIRST, SECOND]) == pytest.approx(0.4)
    assert nvml.driver_version() == "580.1"


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
def test_without_a_driver_nothing_is_known(code, driver):
    driver.failing["init"] = code
    assert (nvml.driver_version(), nvml.process_bytes(FIRST), utilisation(driver, [FIRST])) == (None, None, None)


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION])
def test_an_unsupported_query_spoils_no_other(code, driver):
    driver.failing = {"rates": code}
    assert (utilisation(driver, [FIRST]), nvml.process_bytes(FIRST)) == (None, 100)
    driver.failing = {"running": code}
    assert (nvml.process_bytes(FIRST), nvml.driver_version()) == (None, "580.1")


def test_memory_that_the_driver_does_not_track(driver):
    driver.processes["GPU-aaa"] = [(os.getpid(), None)]
    assert nvml.process_bytes(FIRST) is None


@pytest.mark.parametrize(("sizes", "expected"), [([5], 5), ([5, 6], None), ([], None)])
def test_in_a_container_only_a_lone_process_is_taken_for_this_one(sizes, expected, driver):
    driver.processes["GPU-aaa"] = [(os.getpid() + 1 + at, size) for at, size in enumerate(sizes)]
    assert nvml.process_bytes(FIRST) == expected


@pytest.mark.parametrize(
    ("ends", "expected"),
    [([], (32e9, 0, False)), (["bus1"] * 12, (32e9, 300e9, True)), ([None] * 18, (32e9, 450e9, False))],
)
def test_links_are_pcie_a_bridge_or_a_switch(ends, expected, driver, monkeypatch):
    def state(_handle, link):
        if link >= len(ends):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT if ends else pynvml.NVML_ERROR_NOT_SUPPORTED)
        return pynvml.NVML_FEATURE_ENABLED

    kinds = pynvml.NVML_NVLINK_DEVICE_TYPE_GPU, pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
    for name, function in {
        "MaxPcieLinkGeneration": lambda _: 4,
        "MaxPcieLinkWidth": lambda _: 16,
        "NvLinkState": state,
        "NvLinkRemoteDeviceType": lambda _, link: kinds[ends[link] is None],
        "NvLinkRemotePciInfo": lambda _, link: SimpleNamespace(busId=ends[link]),
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function)
    assert nvml.links(FIRST) == expected


def test_memory_bandwidth_is_an_h100s_from_its_clock_and_bus(driver, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxClockInfo", lambda _, kind: {pynvml.NVML_CLOCK_MEM: 2619}[kind])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryBusWidth", lambda _: 5120)
    assert nvml.memory_bandwidth(FIRST) == pytest.approx(3350e9, rel=0.01)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    held = torch.ones(2**26, device=FIRST)
    assert nvml.driver_version()
    assert (nvml.process_bytes(FIRST) or held.nbytes) >= held.nbytes
