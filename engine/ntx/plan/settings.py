"""The settings that both a flag and a key of the config file can give, each described once."""

from dataclasses import dataclass, fields
from enum import Enum
from pathlib import Path

from ntx.errors import UsageError
from ntx.plan.options import DEVICES, KV_TYPES, REQUANTS, SOURCES, SUBMITTERS
from ntx.plan.sampling import SamplingDefaults

CONFIG_VERSION = 1
MAX_PARALLEL = 256
MAX_QUEUE = 4096
MAX_REPLICAS = 4096
_MAX_PRICE = 10**9


class Kind(Enum):
    """The value says what a setting expects, as an error message puts it."""

    TEXT = "a quoted string"
    INTEGER = "a whole number"
    NUMBER = "a number"
    SIZE = 'a size such as "24G"'
    SWITCH = "true or false"
    PATH = "a quoted path"
    TEXTS = "a list of quoted strings"


@dataclass(frozen=True)
class Setting:
    name: str  # the dataclass field and the config key; with dashes, the flag
    kind: Kind
    help: str
    metavar: str | None = None


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    model_name: str | None = None
    api_key_file: Path | None = None
    allow_unauthenticated: bool = False
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    parallel: int = 16
    max_queue: int = 64
    drain_seconds: int = 60
    also: tuple[str, ...] = ()
    idle_unload: int = 0
    strict_fields: bool = False
    any_stored: bool = False
    map_model: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.host:
            raise UsageError("host is empty. Give an address such as 127.0.0.1.")
        for name, value, lowest, highest in (
            ("port", self.port, 0, 65535),
            ("parallel", self.parallel, 1, MAX_PARALLEL),
            ("max_queue", self.max_queue, 0, MAX_QUEUE),
            ("drain_seconds", self.drain_seconds, 0, 86400),
            ("idle_unload", self.idle_unload, 0, 365 * 86400),
        ):
            if not lowest <= value <= highest:
                raise UsageError(f"{name} must be between {lowest} and {highest}, not {value}.")


@dataclass(frozen=True)
class PowerSettings:
    """The two prices are in any one currency. A limit of 0 is none."""

    price_kwh: float | None = None
    api_price: float | None = None
    max_gpu_temp: int = 85
    max_drive_temp: int = 75
    max_pcie_replays: int = 60

    def __post_init__(self) -> None:
        if self.price_kwh is not None and not 0 <= self.price_kwh <= _MAX_PRICE:  # also true of NaN
            raise UsageError(f"price_kwh must be between 0 and {_MAX_PRICE}, not {self.price_kwh}.")
        if self.api_price is not None and not 0 < self.api_price <= _MAX_PRICE:
            raise UsageError(f"api_price must be above 0 and up to {_MAX_PRICE}, not {self.api_price}.")
        if self.api_price is not None and self.price_kwh is None:
            raise UsageError("api_price is compared with the cost of electricity, so give price_kwh too.")
        for name, celsius in (("max_gpu_temp", self.max_gpu_temp), ("max_drive_temp", self.max_drive_temp)):
            if celsius and not 30 <= celsius <= 110:
                raise UsageError(f"{name} is in °C, from 30 to 110, or 0 for no limit. It is not {celsius}.")
        if self.max_pcie_replays < 0:
            raise UsageError("max_pcie_replays cannot be negative. 0 sets no limit.")


# A row here gives a field of RuntimeOptions its flag, its config key and its comment in a written file.
HARDWARE_SETTINGS = (
    Setting("device", Kind.TEXT, "Where to compute. Default: auto.", "|".join(DEVICES)),
    Setting("vram", Kind.SIZE, "Budget for all that ntx holds in VRAM, such as 24G. Default: what is free."),
    Setting("ram", Kind.SIZE, "Budget for all that ntx holds in RAM, such as 48G. Default: what is free."),
    Setting("ctx", Kind.INTEGER, "Tokens of context to make room for. Default: the planner's choice."),
    Setting(
        "kv_tokens", Kind.INTEGER, "Tokens in the KV cache, which all answers share. Default: one context."
    ),
    Setting("threads", Kind.INTEGER, "CPU threads. Default: the planner's choice."),
    Setting("source", Kind.TEXT, f"How weights on disk are read: {', '.join(SOURCES)}. Default: auto."),
    Setting(
        "cpu_share",
        Kind.INTEGER,
        "Percent of tier B that the CPU computes in place; 0 streams it all. Default: measured.",
        "PERCENT",
    ),
    Setting(
        "submitter", Kind.TEXT, "What rings a bound drive's doorbell. Default: host.", "|".join(SUBMITTERS)
    ),
    Setting(
        "kv_type", Kind.TEXT, "How the KV cache is stored; q8_0 halves it. Default: f16.", "|".join(KV_TYPES)
    ),
)

SPEED_SETTINGS = (
    Setting("draft", Kind.TEXT, "A small model that guesses ahead. The model checks every guess.", "MODEL"),
    Setting("self_spec", Kind.SWITCH, "Guess ahead with the model's resident layers. Needs `ntx calibrate`."),
    Setting("lookup", Kind.SWITCH, "Guess ahead from repetitions in the prompt and the answer."),
    Setting("no_mtp", Kind.SWITCH, "Leave out the model's own drafting head (MTP), which is otherwise used."),
    Setting("draft_budget", Kind.INTEGER, "The most positions that one pass checks. Default: 256 on a GPU."),
    Setting("exact", Kind.SWITCH, "The same bits whatever is batched, reused or drafted. It is slower."),
    Setting(
        "skip_threshold", Kind.NUMBER, "Lossy: leave out layers whose calibrated similarity is above this."
    ),
    Setting("requant", Kind.TEXT, "Lossy: stream weights in fewer bits.", "|".join(REQUANTS)),
    Setting("calibration", Kind.PATH, "The calibration file. Default: the model's own, in the store."),
)
CHAT_SETTINGS = (
    Setting("chat_template", Kind.PATH, "A Jinja chat template to use in place of the model's own."),
    Setting("thinking_budget", Kind.INTEGER, "The most tokens of reasoning in an answer. Default: no limit."),
    Setting(
        "prefix_cache", Kind.SIZE, "Keep this much of past prompts on the drive, such as 20G. Default: none."
    ),
    Setting("prefix_cache_dir", Kind.PATH, "The folder for those prompts. Default: in the store.", "FOLDER"),
)
_KINDS: dict[object, Kind] = {
    float | None: Kind.NUMBER,
    int | None: Kind.INTEGER,
    tuple[str, ...] | None: Kind.TEXTS,
}
SAMPLING_SETTINGS = tuple(
    Setting(each.name, _KINDS[each.type], each.metadata["help"]) for each in fields(SamplingDefaults)
)
RUNTIME_SETTINGS = (*HARDWARE_SETTINGS, *SPEED_SETTINGS, *CHAT_SETTINGS, *SAMPLING_SETTINGS)

PRICE_SETTINGS = (
    Setting("price_kwh", Kind.NUMBER, "What a kWh costs, to show what a million tokens do.", "PRICE"),
    Setting("api_price", Kind.NUMBER, "What a hosted API asks for a million tokens of answers.", "PRICE"),
)
POWER_SETTINGS = (
    *PRICE_SETTINGS,
    Setting("max_gpu_temp", Kind.INTEGER, "Slow down while the GPU is hotter. Default: 85.", "CELSIUS"),
    Setting("max_drive_temp", Kind.INTEGER, "Slow down while a drive is hotter. Default: 75.", "CELSIUS"),
    Setting("max_pcie_replays", Kind.INTEGER, "Slow down past so many link errors a minute. Default: 60."),
)

SERVER_SETTINGS = (
    Setting("host", Kind.TEXT, "Address to listen on. Default: 127.0.0.1."),
    Setting("port", Kind.INTEGER, "Port to listen on; 0 picks a free one. Default: 8000."),
    Setting("model_name", Kind.TEXT, "The model's name in the API. Default: from MODEL."),
    Setting("api_key_file", Kind.PATH, "File that holds the key clients must send."),
    Setting("allow_unauthenticated", Kind.SWITCH, "Listen beyond loopback without an API key."),
    Setting("allow_host", Kind.TEXTS, "Further names that clients may reach the server by.", "NAME"),
    Setting("allow_origin", Kind.TEXTS, "Web origins whose pages may call the server.", "URL"),
    Setting("parallel", Kind.INTEGER, "Answers generated at once. Default: 16."),
    Setting("max_queue", Kind.INTEGER, "Further answers that may wait; then 429. Default: 64."),
    Setting("drain_seconds", Kind.INTEGER, "Time that requests get to finish on SIGTERM. Default: 60."),
    Setting("also", Kind.TEXTS, "Further models, loaded when a request names them.", "NAME=MODEL"),
    Setting("any_stored", Kind.SWITCH, "Load any stored model that a request names. Nothing is downloaded."),
    Setting("map_model", Kind.TEXTS, "Answer to other names, as in 'claude-*=small'.", "PATTERN=NAME"),
    Setting(
        "idle_unload", Kind.INTEGER, "Give the memory back after this long unused. Default: never.", "SECONDS"
    ),
    Setting(
        "strict_fields", Kind.SWITCH, "Refuse unknown fields and hosted tools, instead of ignoring them."
    ),
)

# The config file: what stands at its top, and its tables.
TOP_SETTINGS = (
    Setting("model", Kind.TEXT, "A GGUF file, a Hugging Face name or ollama:NAME."),
    Setting("hardware", Kind.TEXTS, "What this file was made for. ntx warns on other hardware."),
)
SECTIONS = {"runtime": RUNTIME_SETTINGS, "server": SERVER_SETTINGS, "power": POWER_SETTINGS}
# A table [models.NAME] takes these, and the runtime's settings but for those that hold for a whole process.
PROCESS_SETTINGS = ("ram", "vram", "prefix_cache", "prefix_cache_dir")
MODEL_SETTINGS = (
    TOP_SETTINGS[0],
    *(setting for setting in SERVER_SETTINGS if setting.name == "parallel"),
    Setting("keep_loaded", Kind.SWITCH, "Load it first and never unload it. Other models get what is left."),
)
