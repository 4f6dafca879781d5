"""How a node of the fleet runs Ray: with a token, on known ports, and with those closed to outsiders."""

from collections.abc import Sequence

RAY = "2.61.0"
RAY_PACKAGE = f"ray[serve]=={RAY}"
PORTS = 200
# Without this file in its home, a head asks the clouds' metadata addresses, even with usage statistics off.
NO_CLOUD_FILE = "ray_bootstrap_config.yaml"

# Ray would otherwise pick these at random. The head's own port comes first.
_PORT_FLAGS = (
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
    "dashboard-agent-grpc-port",
    "dashboard-agent-listen-port",
    "metrics-export-port",
    "ray-client-server-port",
)
_PORT_VARIABLES = {"DASHBOARD_METRIC_PORT": 10, "AUTOSCALER_METRIC_PORT": 11}
_FIRST_WORKER = 20
_OBJECT_STORE_BYTES = 256 << 20  # only requests pass through it, and the RAM is for weights


def node_arguments(own: str, head: str, head_port: int, port: int) -> list[str]:
    """For the `ray` command. The node's ports begin at `port`."""
    # Only the router's memory of prefixes asks for a CPU. On the head, it outlives any other node.
    role = [f"--address={head}:{head_port}", "--num-cpus=0"]
    if (own, port) == (head, head_port):
        role = ["--head", f"--port={port}", "--include-dashboard=false", "--num-cpus=1"]
    return [
        "start",
        "--block",
        "--disable-usage-stats",
        f"--node-ip-address={own}",
        *role,
        *(f"--{flag}={number}" for number, flag in enumerate(_PORT_FLAGS, port + 1)),
        f"--min-worker-port={port + _FIRST_WORKER}",
        f"--max-worker-port={port + PORTS - 1}",
        f"--object-store-memory={_OBJECT_STORE_BYTES}",
    ]


def node_variables(port: int, scratch: str, token_file: str) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": token_file,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": scratch,
        "TMPDIR": scratch,
        "RAY_ROTATION_MAX_BYTES": str(4 << 20),  # the logs lie in RAM
        # It kills replicas where RAM is nearly full, which is how a plan leaves it.
        "RAY_memory_monitor_refresh_ms": "0",
        **{name: str(port + offset) for name, offset in _PORT_VARIABLES.items()},
    }


def firewall(members: Sequence[str], port: int) -> str:
    """A table of its own, which only drops: the host's other rules stay in force."""
    return f"""\
# Written by ntx-setup. The first two lines make loading it again a replacement.
table inet ntx_fleet
delete table inet ntx_fleet
table inet ntx_fleet {{
    chain input {{
        type filter hook input priority filter - 10; policy accept;
        iif "lo" accept
        ip saddr {{ {", ".join(members)} }} accept
        tcp dport {port}-{port + PORTS - 1} drop
    }}
}}
"""
