"""The NVIDIA driver and the CUDA toolchain."""

from collections.abc import Iterator

from ntx_setup.checks.finding import Finding, Status
from ntx_setup.checks.fixes import fix_with
from ntx_setup.checks.gpu import bar1_covers_vram
from ntx_setup.probe.driver_packages import OLDEST_BLACKWELL_DRIVER, how_to_install, is_blackwell
from ntx_setup.probe.host import Host
from ntx_setup.probe.nvidia import STATIC_BAR1_KEY, NvidiaDriver, Source, Verdict, bar1_needed, explain
from ntx_setup.probe.platform import version_of

_OLDEST_DRIVER_FOR_CUDA = {11: 450, 12: 525, 13: 580}


def static_bar1_is_on(driver: NvidiaDriver) -> bool:
    """It exists from driver 565, and is automatic from 580."""
    version = version_of(driver.version)
    return (
        version >= (565,) and driver.registry.get(STATIC_BAR1_KEY, "2" if version >= (580,) else "0") != "0"
    )


def has_static_bar1(host: Host) -> bool:
    """Left to itself, the driver passes over a card as tight as the RTX 5090, where forcing works."""
    if not static_bar1_is_on(host.nvidia):
        return False
    fitting = [gpu for gpu in host.gpus if bar1_covers_vram(host, gpu)]
    is_roomy = any(gpu.bar1_size >= bar1_needed(host.live.vram[gpu.address]) for gpu in fitting)
    return host.nvidia.registry.get(STATIC_BAR1_KEY) == "1" or is_roomy or not fitting


def can_force_static_bar1(host: Host) -> bool:
    """The option reaches every card."""
    return version_of(host.nvidia.version) >= (565,) and all(bar1_covers_vram(host, gpu) for gpu in host.gpus)


def check_driver(host: Host) -> Iterator[Finding]:
    driver = host.nvidia
    install = f"Install the open driver: {how_to_install(host.platform)}. Then reboot."
    if driver.version:
        detail = f"NVIDIA driver {driver.version}, {'open' if driver.is_open else 'proprietary'} flavour."
        is_recent = driver.is_open and version_of(driver.version) >= (OLDEST_BLACKWELL_DRIVER,)
        if not is_recent and any(map(is_blackwell, host.gpus)):
            detail += f" The RTX 50 series needs the open flavour, {OLDEST_BLACKWELL_DRIVER} or later."
            yield Finding("driver", Status.FAIL, detail, install)
        else:
            yield Finding("driver", Status.OK, detail)
        yield _static_bar1(host)
    elif host.gpus:
        holder = f"; {host.gpus[0].driver} has the GPU" if host.gpus[0].driver else ""
        fix = "Give the container the GPU and its driver." if host.platform.confinement else install
        yield Finding("driver", Status.FAIL, f"The NVIDIA driver is not loaded{holder}.", fix)
    for source in driver.sources:
        yield _source(host, source)
    if driver.version and not driver.sources:
        kind = (
            "the distribution's prebuilt modules" if driver.is_prebuilt else "modules installed without DKMS"
        )
        yield Finding(
            "dkms",
            Status.INFO,
            f"The driver comes from {kind}, so there is no source to judge or patch.",
            "Only GPU-submitted queues can need the patch. If they fail, install the open driver's DKMS "
            "package (nvidia-dkms-VERSION-open on Ubuntu).",
        )


def check_toolchain(host: Host) -> Iterator[Finding]:
    tools = host.toolchain
    if (0,) < version_of(host.nvidia.version) < (_OLDEST_DRIVER_FOR_CUDA[13],):
        detail = (
            f"Driver {host.nvidia.version} cannot run CUDA 13, which the wheel holds and a build fetches. "
            "Only an ntx built with a CUDA 12 toolkit can use the GPU."
        )
        fix = f"Upgrade the driver: {how_to_install(host.platform)}. Then reboot."
        has_cuda_12 = version_of(tools.cuda)[:1] == (12,)
        yield Finding("driver-age", Status.INFO if has_cuda_12 else Status.WARN, detail, fix)
    if not tools.cuda:
        if host.gpus:
            detail = "No CUDA toolkit was found. A wheel needs none, and a build fetches CUDA 13 for itself."
            yield Finding("cuda", Status.INFO, detail)
        return
    oldest = _OLDEST_DRIVER_FOR_CUDA.get(version_of(tools.cuda)[0], 0)
    if host.nvidia.version and version_of(host.nvidia.version) < (oldest,):
        detail = f"CUDA {tools.cuda} needs driver {oldest} or later, not {host.nvidia.version}."
        yield Finding("cuda", Status.FAIL, detail, "Upgrade the driver, or build with an older toolkit.")
    else:
        yield Finding("cuda", Status.OK, f"CUDA {tools.cuda}.")

    newest = tools.newest_gcc_for_cuda
    if tools.default_gcc is None:
        fix = fix_with(host, "apply --build-tools", "") or "Install it."
        yield Finding("compiler", Status.INFO, "g++ is not installed. Only building ntx needs it.", fix)
    elif newest and tools.default_gcc > newest:
        fitting = max((major for major in tools.installed_gccs if major <= newest), default=None)
        fix = (
            f"ntx's build takes g++-{fitting} by itself. For other programs, set CUDAHOSTCXX=g++-{fitting}."
            if fitting
            else f"Install g++ {newest}. Without it, ntx's build tries NVIDIA's compiler from PyPI."
        )
        detail = f"CUDA {tools.cuda} takes g++ up to {newest}, and the default is {tools.default_gcc}."
        yield Finding("compiler", Status.WARN, detail, fix)
    else:
        yield Finding("compiler", Status.OK, f"g++ {tools.default_gcc} suits CUDA {tools.cuda}.")

    if tools.clashing_functions:
        detail = f"CUDA {tools.cuda} and this glibc disagree on {' and '.join(tools.clashing_functions)}"
        if tools.has_header_shim:
            yield Finding("cuda-headers", Status.OK, f"{detail}; ntx-setup's shim header settles it.")
        else:
            detail += ". ntx's build works around that, and other CUDA sources do not compile."
            shim = fix_with(host, "apply --build-tools", "")
            yield Finding("cuda-headers", Status.WARN, detail, f"{shim} Or upgrade CUDA." if shim else "")


def _static_bar1(host: Host) -> Finding:
    if has_static_bar1(host):
        return Finding(
            "static-bar1", Status.OK, "The driver maps all VRAM into BAR1 wherever BAR1 is large enough."
        )
    fix = ""
    if version_of(host.nvidia.version) < (565,):
        fix = "Upgrade the driver to 580 or later."
    elif can_force_static_bar1(host):
        # Nothing by hand: stored for good, the option would leave a black screen after a BIOS reset.
        fix = fix_with(host, "apply --static-bar1", "")
    return Finding("static-bar1", Status.INFO, "Static BAR1 is off. Only the p2p source needs it.", fix)


def _source(host: Host, source: Source) -> Finding:
    identifier, kernel = f"dkms:{source.package}/{source.version}", host.platform.kernel
    subject = f"The DKMS source {source.package} {source.version}"
    state = f"It is {'' if source.is_installed else 'not '}built for Linux {kernel}."
    if source.verdict is not Verdict.WORKS:
        problem, fix = explain(source.verdict, host.platform.family)
        if source.verdict is Verdict.NEEDS_OPEN:
            fix = f"Switch to the open flavour: {how_to_install(host.platform)}. Then reboot."
        elif source.verdict is Verdict.NEEDS_PATCH and host.platform.refusal:
            fix = explain(Verdict.NEEDS_UPGRADE, host.platform.family)[1]
        return Finding(
            identifier, Status.WARN, f"{subject} {problem}. Only GPU-submitted queues fail. {state}", fix
        )
    if not source.is_installed:
        fix = f"Run `sudo dkms install {source.package}/{source.version} -k {kernel}`."
        return Finding(identifier, Status.WARN, f"{subject} needs no patch. {state}", fix)
    return Finding(identifier, Status.OK, f"{subject} needs no patch. {state}")
