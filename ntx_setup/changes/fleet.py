"""Joins a provisioned host to a Ray cluster, and on its head runs `ntx fleet`."""

import ipaddress
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath

from ntx.errors import UsageError
from ntx_setup.changes import engine, vfio
from ntx_setup.changes.changes import Changes
from ntx_setup.changes.files import put_file, take_back_file
from ntx_setup.changes.journal import Record
from ntx_setup.changes.planning import ENGINE_FOLDER
from ntx_setup.changes.ray_node import (
    NO_CLOUD_FILE,
    PORTS,
    RAY,
    RAY_PACKAGE,
    firewall,
    node_arguments,
    node_variables,
)
from ntx_setup.changes.units import FOLDER, is_active, put_unit, quote, undo_unit
from ntx_setup.changes.users import SERVICE_HOME
from ntx_setup.errors import SetupError
from ntx_setup.system import System

NODE_UNIT = "ntx-ray.service"
GATEWAY_UNIT = "ntx-fleet.service"
RULES = "/etc/ntx/fleet.nft"
TOKEN = "/etc/ntx/fleet-token"
_SCRATCH = "/run/ntx-ray"


def apply(changes: Changes, *, members: Sequence[str], token_file: str, port: int = 16300) -> None:
    """members are the addresses of all hosts, the head's first. token_file is a copy on this host."""
    system = changes.system
    addresses = list(dict.fromkeys(map(_address, members)))
    if not 1024 <= port <= 32768 - PORTS:  # above lie the ports that the kernel hands out
        raise UsageError(f"The first of Ray's ports must be from 1024 to {32768 - PORTS}, not {port}.")
    token = system.value(token_file) if token_file else ""
    if not re.fullmatch(r"[!-~]{32,256}", token):
        raise UsageError(
            "ntx_fleet_token_file must name a file with one word of 32 to 256 characters. "
            "Make one with: openssl rand -hex 32"
        )
    own = _own_address(system, addresses)
    privileges = _service_lines(system)
    if not (nft := system.which("nft") or (changes.dry_run and "/usr/sbin/nft")):
        raise SetupError("Without nftables, Ray's ports would be open to all. Install the package nftables.")

    changed = _install_ray(changes)
    changed |= _put_token(changes, token)
    changed |= put_file(changes, RULES, firewall(addresses, port))
    put_file(changes, f"{SERVICE_HOME}/{NO_CLOUD_FILE}", "{}\n", inert=True)
    changed |= put_unit(changes, NODE_UNIT, _node_unit(nft, own, addresses, port, privileges))
    units = [NODE_UNIT]
    if own == addresses[0]:
        changed |= put_unit(changes, GATEWAY_UNIT, _gateway_unit(own, port, privileges))
        units.append(GATEWAY_UNIT)
    elif record := changes.recall(f"unit {GATEWAY_UNIT}"):  # it was the head
        undo_unit(changes, GATEWAY_UNIT, record)
        changes.forget(f"unit {GATEWAY_UNIT}")
        take_back_file(changes, f"{FOLDER}/{GATEWAY_UNIT}")
    if changed and is_active(changes, NODE_UNIT):
        changes.owe(("systemctl", "try-restart", NODE_UNIT))
    changes.settle()
    for unit in units:
        if not is_active(changes, unit):
            changes.run(f"start {unit}", "systemctl", "start", unit)


def undo_secret(changes: Changes, name: str, record: Record) -> None:
    if changes.system.exists(name):
        changes.act(f"remove {name}", partial(changes.system.remove, name))


def _address(text: str) -> str:
    try:
        address = ipaddress.IPv4Address(str(text).strip())
    except ValueError:
        address = None
    if address is None or address.is_loopback or address.is_unspecified:
        raise UsageError(
            f"ntx_fleet_members takes the hosts' IPv4 addresses, such as 10.0.0.1, not {text!r}."
        )
    return str(address)


def _own_address(system: System, addresses: Sequence[str]) -> str:
    local = re.findall(r" inet ([\d.]+)", system.run("ip", "-4", "-oneline", "address"))
    own = [address for address in addresses if address in local]
    if len(own) != 1:
        raise SetupError(
            f"ntx_fleet_members must hold exactly one of this host's addresses: {', '.join(local)}."
        )
    return own[0]


def _service_lines(system: System) -> str:
    """A replica needs what the host's own server has, and no more."""
    unit = system.read(f"{FOLDER}/{engine.UNIT}")
    if unit is None or not system.exists(f"{ENGINE_FOLDER}/bin/pip"):
        raise SetupError(
            f"This host has no {engine.UNIT} from {ENGINE_FOLDER}. Run provision.yml first, with "
            "ntx_model and ntx_engine_package."
        )
    lines = unit.partition("[Service]\n")[2].partition("\n[")[0].splitlines()
    return "".join(f"{line}\n" for line in lines if line and not line.startswith(("ExecStart=", "Restart=")))


def _install_ray(changes: Changes) -> bool:
    system = changes.system
    if system.glob(f"{ENGINE_FOLDER}/lib/*/site-packages/ray-{RAY}.dist-info"):
        return False
    # The service's user must be able to read it, whatever root's umask.
    previous_umask = os.umask(0o022)
    try:
        changes.run(f"install {RAY_PACKAGE}", f"{ENGINE_FOLDER}/bin/pip", "install", "--quiet", RAY_PACKAGE)
    finally:
        os.umask(previous_umask)
    return True


def _put_token(changes: Changes, token: str) -> bool:
    """Not by put_file, which shows what it writes."""
    if changes.system.read(TOKEN) == token:
        return False
    changes.record(f"secret {TOKEN}", {})
    changes.act(f"write {TOKEN}", partial(changes.system.write, TOKEN, token, 0o600))
    return True


def _node_unit(nft: str, own: str, members: Sequence[str], port: int, privileges: str) -> str:
    command = " ".join(map(quote, [f"{ENGINE_FOLDER}/bin/ray", *node_arguments(own, members[0], port, port)]))
    return (
        "[Unit]\nDescription=Ray node of the ntx fleet\nStartLimitIntervalSec=0\n"
        "Wants=network-online.target\n"
        # Both want the GPU. Of two such units, systemd starts at boot the one that names the conflict.
        f"Conflicts={engine.UNIT}\n"
        f"After=network-online.target nftables.service {vfio.UNIT} {engine.UNIT}\n"
        # Reloading the host's own rules flushes ours.
        "ReloadPropagatedFrom=nftables.service\nPartOf=nftables.service\n\n"
        f"[Service]\nExecStartPre=+{nft} -f {RULES}\nExecReload=+{nft} -f {RULES}\nExecStart={command}\n"
        f"ExecStopPost=-+{nft} delete table inet ntx_fleet\nRuntimeDirectory={PurePosixPath(_SCRATCH).name}\n"
        # For the port that each replica picks at random.
        f"IPAddressDeny=any\nIPAddressAllow=localhost {' '.join(members)}\n"
        f"RuntimeDirectoryMode=0700\n{_shared_lines(port)}{privileges}"
    )


def _gateway_unit(own: str, port: int, privileges: str) -> str:
    return (
        "[Unit]\nDescription=ntx fleet endpoint\nStartLimitIntervalSec=0\n"
        f"Requires={NODE_UNIT}\nAfter={NODE_UNIT}\n\n"
        "[Service]\n"
        f"ExecStart={ENGINE_FOLDER}/bin/ntx fleet --config {engine.CONFIG} --address {own}:{port}\n"
        f"ReadWritePaths={_SCRATCH}\n{_shared_lines(port)}{privileges}"
    )


def _shared_lines(port: int) -> str:
    variables = node_variables(port, _SCRATCH, "/run/credentials/%n/token")
    lines = [f"Environment={name}={value}" for name, value in variables.items()]
    return "\n".join([*lines, f"LoadCredential=token:{TOKEN}", "Restart=always", ""])
