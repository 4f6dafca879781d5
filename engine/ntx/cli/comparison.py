"""A row for each of several models: for `ntx plan` on a repository, and for `ntx suggest`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ntx.cli.answers import harmless
from ntx.cli.tables import columns
from ntx.errors import BudgetError, ModelError, NtxError, UsageError
from ntx.figures import format_figure
from ntx.gguf.file import GgufFile
from ntx.measure.comparison import Comparison, Outlook
from ntx.measure.forecast import USUAL_DEPTH, Forecast
from ntx.plan import report
from ntx.plan.what_if import Machine
from ntx.sizes import GIB


@dataclass(frozen=True)
class Row:
    label: str
    name: str  # as MODEL
    size: int
    outlook: Outlook | NtxError

    @staticmethod
    def of(comparison: Comparison, label: str, name: str, gguf: GgufFile) -> "Row":
        size = sum(tensor.nbytes for tensor in gguf.tensors.values())
        try:
            return Row(label, name, size, comparison.outlook(gguf))
        except (BudgetError, ModelError, UsageError) as error:
            return Row(label, name, size, error)

    @property
    def command(self) -> str | None:
        return f"ntx chat {shlex.quote(self.name)}" if isinstance(self.outlook, Outlook) else None


def comparison_fields(comparison: Comparison, rows: Sequence[Row]) -> dict[str, object]:
    _outlooks(rows)
    return {"projection": comparison.machine is not None, "models": list(map(_fields, rows))}


def comparison_lines(comparison: Comparison, rows: Sequence[Row], heading: str) -> list[str]:
    outlooks = _outlooks(rows)
    depths = [min(USUAL_DEPTH, outlooks[0].plan.limits.context), comparison.depth]
    table = [
        ["", "", "", "", "", "", "Decode", "Prefill", "Decode", "Prefill"],
        [heading, "Size", "VRAM", "RAM", "Drive", "Context", *(f"@{at}" for at in depths for _ in "dp")],
        *map(_cells, rows),
    ]
    lines = [
        f"A projection, for {comparison.machine}."
        if comparison.machine
        else f"Predicted for {report.unit_name(outlooks[0].plan)}.",
        "Sizes are GiB. Speeds are tokens/s, for a prompt of @ tokens, before any drafting.",
        "",
        *columns(table, right=range(1, len(table[0]))),
        "",
    ]
    if contexts := [each.deep_context for each in outlooks if each.deep_context]:
        lines.append(f"* With --ctx {max(contexts)}, which is more than its default here.")
    if any(not each.deep for each in outlooks):
        lines.append(f"- A prompt of {comparison.depth} tokens does not fit.")
    if not comparison.machine and any(each.plan.reads_drive for each in outlooks):
        lines.append(f"The drive is taken to read {Machine.drives:g} GB/s.")
    refused = (row for row in rows if isinstance(row.outlook, NtxError))
    return [*lines, *(harmless(f"{row.label}: {row.outlook}") for row in refused)]


def _outlooks(rows: Sequence[Row]) -> list[Outlook]:
    """Of those that run. If none does, the first one's reason is the command's error."""
    outlooks = [row.outlook for row in rows if isinstance(row.outlook, Outlook)]
    if not outlooks:
        raise next(row.outlook for row in rows if isinstance(row.outlook, NtxError))
    return outlooks


def _cells(row: Row) -> list[str]:
    start, outlook = [row.label, _gib(row.size)], row.outlook
    if isinstance(outlook, NtxError):
        return [*start, "does not fit" if isinstance(outlook, BudgetError) else "cannot run"]
    mark = "*" if outlook.deep_context else ""
    return [
        *start,
        *map(_gib, outlook.plan.tier_bytes.values()),
        str(outlook.plan.limits.context),
        *_speeds(outlook.short),
        *([mark + speed for speed in _speeds(outlook.deep)] if outlook.deep else ["-", "-"]),
    ]


def _gib(size: int) -> str:
    return f"{size / GIB:.{1 if size >= GIB else 2}f}" if size else "0"


def _speeds(expected: Forecast) -> list[str]:
    return [format_figure(expected.predicted.tok_s), format_figure(expected.prefill_tok_s)]


def _fields(row: Row) -> dict[str, object]:
    fields: dict[str, object] = {"name": row.name, "bytes": row.size, "command": row.command}
    if isinstance(outlook := row.outlook, NtxError):
        return fields | {"error": str(outlook)}
    context = outlook.plan.limits.context
    depths = [
        {
            "depth": expected.depth,
            "context": needed,
            "predicted_tok_s": expected.predicted.tok_s,
            "predicted_prefill_tok_s": expected.prefill_tok_s,
        }
        for expected, needed in ((outlook.short, context), (outlook.deep, outlook.deep_context or context))
        if expected
    ]
    return fields | report.plan_fields(outlook.plan) | {"files": [], "depths": depths}
