"""All that is decided before weights are loaded: the device, the source and the plan."""

from dataclasses import dataclass, replace

from ntx import _native
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from ntx.lossy.requant import make_copy
from ntx.plan.options import RuntimeOptions
from ntx.plan.planner import Workload
from ntx.plan.report import placement_lines
from ntx.plan.sharing import Sharing
from ntx.runtime.devices import OpenDevice, open_device
from ntx.runtime.host import default_threads, profile_host
from ntx.runtime.planning import Arrangement, open_draft, plan_with_options
from ntx.runtime.sources import OpenSource, imagined_source, open_file_source, open_source
from ntx.sizes import MIB, format_size


@dataclass(frozen=True, kw_only=True)
class Setup(Arrangement):
    gguf: GgufFile
    options: RuntimeOptions
    device: OpenDevice
    source: OpenSource
    draft: "Setup | None" = None

    def summary(self, sharing: Sharing) -> list[str]:
        return [
            *placement_lines(self.plan, sharing),
            *filter(None, (*self._source_lines(), self.device.note, self._swap_note())),
            *filter(None, (self._drafting_note(), self.price)),
        ]

    def with_paced_link(self, bytes_per_second: float) -> "Setup":
        native = _native.with_paced_link(self.device.native, bytes_per_second)
        return replace(self, device=replace(self.device, native=native))

    def _source_lines(self) -> list[str]:
        """How a drive is read matters only if weights stay there, or if loading takes an unusual way."""
        source, streams = self.source.native, self.plan.tier_bytes["C"] > 0 or self.plan.reads_drive
        if self.gguf.is_imagined:
            return [self.source.note] if streams else []
        usual = self.options.source == "auto" and source.name == "direct" and "because" not in source.detail
        if usual and not streams:
            return [f"Source: {self.gguf.paths[0]}"]
        return [f"Source: {source.name} ({source.detail})", self.source.note]

    def _drafting_note(self) -> str:
        drafters = [self.draft.plan.network.name] if self.draft else []
        if self.draft_layers:
            drafters.append(f"{len(self.draft_layers)} of its own {len(self.plan.network.layers)} layers")
        if self.plan.network.draft_head:
            drafters.append("its MTP head")
        if self.options.lookup:
            drafters.append("lookup")
        return (
            f"Drafting with {' and '.join(drafters)}, up to {self.tree_size} positions a pass"
            if drafters
            else ""
        )

    def _swap_note(self) -> str:
        # CUDA pins through its driver, outside the limit, and hugepages are never swapped.
        host = self.plan.host
        exposed = self.plan.pinned_bytes - host.hugepages_free
        if host.gpu or host.memlock is None or exposed <= host.memlock or not host.has_swap:
            return ""
        return (
            f"The memlock limit is {format_size(host.memlock)}, so the weights in RAM can be swapped out. "
            "Raise it with `ulimit -l` if the speed drops."
        )


def _server_bytes(vocab_size: int) -> int:
    """Its HTTP libraries, the tokenizer and llguidance's copy of that, as measured on two vocabularies."""
    return 24 * MIB + 750 * vocab_size


def prepare(
    gguf: GgufFile,
    options: RuntimeOptions,
    *,
    logit_rows: int = 1,
    for_server: bool = False,
    sequences: int | None = None,
    for_loading: bool = True,
) -> Setup:
    """`for_server` plans for a later `ntx serve`, which will hold more than this process does.

    `sequences` is the most that will run at once, and each gets a row of logits.
    Only `for_loading` writes what `requant` needs.
    """
    network, draft = read_network(gguf), open_draft(gguf, options)
    device = open_device(
        options.device, options.threads or default_threads(), _native.Network(network.program)
    )
    # A requantised copy is a file, which no bound drive holds; and its name is only known with the plan.
    source = imagined_source() if gguf.is_imagined else None
    if not source and not options.requant:
        source = open_source(options.source, network, device.native, options.submitter)
    writes_vram = source.native.writes_device_memory if source else options.source == "gds"
    workload = Workload(max(logit_rows, sequences or 1), sequences)

    def arranged() -> Arrangement:
        host = profile_host(device, _server_bytes(network.vocab_size) if for_server else 0)
        host = replace(host, drive_writes_vram=writes_vram)
        return plan_with_options(gguf, draft, options, device.native, host, workload)

    made = arranged()
    if for_loading and options.requant and made.lacks_copy:
        make_copy(gguf, options.requant)
        made = arranged()  # since making the copy leaves the process larger
    source = source or open_file_source(options.source, made.plan.network, device.native)
    draft_setup = None
    if draft and made.draft_plan:
        draft_source = open_file_source("auto", made.draft_plan.network, device.native)
        draft_setup = Setup(
            made.draft_plan, gguf=draft, options=RuntimeOptions(), device=device, source=draft_source
        )
    return Setup(**vars(made), gguf=gguf, options=options, device=device, source=source, draft=draft_setup)
