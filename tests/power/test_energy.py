"""Counters as the kernel and NVML present them, and what is made of them."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from ntx.errors import UsageError
from ntx.plan.settings import PowerSettings
from ntx.power.energy import EnergyMeter, EnergyReport
from ntx.power.monitor import Monitor
from ntx.power.sensors import EnergySensor, Sensors, drive_thermometers, find_sensors, rapl_sensors
from ntx.runtime import nvml

RANGE = 262_143_328_850  # microjoules, as Intel's desktop parts have it
CARD = "0000:0A:00.0"


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def link(root, name, target):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).symlink_to(root / target)


def zones(root, **microjoules):
    names = {
        "package0": ("intel-rapl:0", "package-0"),
        "core": ("intel-rapl:0:0", "core"),
        "dram": ("intel-rapl:0:1", "dram"),
        "package1": ("intel-rapl:1", "package-1"),
        "psys": ("intel-rapl:2", "psys"),
        "mmio": ("intel-rapl-mmio:0", "package-0"),
    }
    for key, (folder, name) in names.items():
        files = {"name": name, "energy_uj": microjoules.get(key, 0), "max_energy_range_uj": RANGE}
        put(root / "class/powercap" / folder, files)


def test_rapl_adds_sockets_counts_no_zone_twice_and_survives_a_wrap(tmp_path):
    zones(tmp_path, package0=RANGE - 1_000_000)
    meter = EnergyMeter(rapl_sensors(tmp_path))
    meter.restart(0)
    zones(tmp_path, package0=2_000_000, package1=4_000_000, dram=500_000, core=9**9, psys=9**9, mmio=9**9)
    assert meter.sample(1) == pytest.approx({"cpu": 7, "ram": 0.5})


def test_a_counter_that_cannot_be_read_is_not_called_measured(tmp_path):
    put(tmp_path / "class/powercap/intel-rapl:0", {"name": "package-0"})
    assert rapl_sensors(tmp_path) == []
    assert "not measured" in EnergyReport.of({}, 100, 1, PowerSettings(0.3)).lines(PowerSettings(0.3))[0]


@pytest.fixture
def card(monkeypatch):
    """Stands in for the driver's library, below NVIDIA's own Python bindings."""
    values = {"nvmlDeviceGetCount_v2": 1, "nvmlDeviceGetPowerUsage": 250_000, "nvmlDeviceGetTemperature": 71}
    values |= {"nvmlDeviceGetPcieReplayCounter": 3, "nvmlDeviceGetTotalEnergyConsumption": 5_000}

    def function(name):
        def call(*arguments):
            assert name.startswith("nvmlDeviceGet"), "a setting was changed"
            if name.startswith("nvmlDeviceGetPciInfo"):
                arguments[-1]._obj.busId = b"00000000:0A:00.0"
            elif name in values:
                arguments[-1]._obj.value = values[name]
            elif "Handle" not in name:
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            return pynvml.NVML_SUCCESS

        return call

    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", function)
    monkeypatch.setattr(nvml, "_library", lambda: pynvml)
    return values


def on_a_gpu(from_drive=0, thermometers=()):
    plan = SimpleNamespace(pass_bytes={"C": from_drive}, host=SimpleNamespace(gpu=True))
    device = SimpleNamespace(native=SimpleNamespace(address=CARD))
    return SimpleNamespace(plan=plan, device=device, source=SimpleNamespace(thermometers=thermometers))


@pytest.mark.parametrize(("counts_energy", "joules"), [(True, 600), (False, 500)])
def test_a_card_gives_its_counter_or_else_its_watts(card, tmp_path, counts_energy, joules):
    if not counts_energy:
        del card["nvmlDeviceGetTotalEnergyConsumption"]
    sensors = find_sensors(on_a_gpu(), tmp_path)
    meter = EnergyMeter(sensors.energy)
    meter.restart(10)
    card["nvmlDeviceGetTotalEnergyConsumption"] = 605_000
    assert meter.sample(12) == {"gpu": joules}
    assert (sensors.gpu_celsius(), sensors.pcie_replays()) == (71, 3)


def test_bound_drives_are_watched_only_if_passes_read_them(card, tmp_path):
    thermometers = (lambda: 50, lambda: None, lambda: 66)
    assert find_sensors(on_a_gpu(1, thermometers), tmp_path).drive_celsius() == 66
    assert find_sensors(on_a_gpu(0, thermometers), tmp_path).drive_celsius() is None


@pytest.mark.parametrize(
    ("block", "expected"),
    [("pci/nvme0/nvme0n1/nvme0n1p2", [41]), ("virtual/dm-0", [41, 52]), (None, [41, 52, 63])],
)
def test_the_thermometers_are_those_of_the_models_drives(tmp_path, block, expected):
    devices, model = tmp_path / "devices", tmp_path / "model.gguf"
    model.touch()
    for number, degrees in enumerate((41_000, 52_000, 63_000)):
        put(devices, {f"pci/nvme{number}/hwmon{number}/temp1_input": degrees})
        link(tmp_path, f"class/nvme/nvme{number}", f"devices/pci/nvme{number}")
    put(devices, {"pci/nvme0/nvme0n1/nvme0n1p2/partition": 2})
    link(devices, "pci/nvme0/nvme0n1/device", "pci/nvme0")
    link(devices, "virtual/subsystem/nvme1n1/device", "virtual/subsystem")
    link(devices, "virtual/subsystem/nvme1", "pci/nvme1")
    link(devices, "virtual/dm-0/slaves/nvme0n1p2", "pci/nvme0/nvme0n1/nvme0n1p2")
    link(devices, "virtual/dm-0/slaves/nvme1n1", "virtual/subsystem/nvme1n1")
    if block:
        number = model.stat().st_dev
        link(tmp_path, f"dev/block/{os.major(number)}:{os.minor(number)}", f"devices/{block}")
    assert [read() for read in drive_thermometers([model], tmp_path)] == expected


def test_cost_and_break_even():
    # 36 J a token is 10 kWh for a million.
    prices = PowerSettings(price_kwh=0.3, api_price=0.4)
    alone = EnergyReport.of({"gpu": 3000, "cpu": 600}, 100, 1, prices)
    assert alone.lines(prices) == [
        "Energy: 36 J a token, counting only the GPU and the CPU",
        "Cost: 3 for a million tokens, at 0.3 a kWh",
        "Break-even with 0.4 for a million: 8 streams",
    ]
    assert EnergyReport.of({"gpu": 3600}, 1600, 16, prices).break_even_streams == 8
    cheap = PowerSettings(0.3, 0.01)
    assert "over 256 streams" in EnergyReport.of({"gpu": 3600}, 100, 1, cheap).lines(cheap)[-1]
    assert EnergyReport.of({"gpu": 3600}, 100, 1, PowerSettings(0, 1)).break_even_streams == 1


def test_idle_time_costs_no_token_anything():
    now = 0
    monitor = Monitor(PowerSettings(), print, lambda: now)
    monitor.watch(Sensors([EnergySensor("gpu", lambda: 100 * now)]))
    for _ in range(2):
        now += 3600
        for _ in range(3):
            monitor.before_pass()
            now += 0.5
            monitor.after_pass(5, 5)
        monitor.fall_idle()
    assert (monitor.energy.joules, monitor.energy.joules_per_token) == ({"gpu": 300}, 10)


@pytest.mark.parametrize(
    "settings",
    [
        {"price_kwh": -1},
        {"price_kwh": float("nan")},
        {"price_kwh": 1, "api_price": 0},
        {"api_price": 1},
        {"max_gpu_temp": 185},
        {"max_pcie_replays": -1},
    ],
)
def test_settings_that_make_no_sense_are_refused(settings):
    with pytest.raises(UsageError, match=list(settings)[-1]):
        PowerSettings(**settings)
