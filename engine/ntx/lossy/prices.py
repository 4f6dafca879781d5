"""Says what a lossy option leaves out, and what that was measured to cost."""

from collections.abc import Sequence

from ntx.figures import format_figure
from ntx.lossy.calibration import Loss, Price

_SAME_SHARE = 0.1  # the share that is streamed moves a little with the context and with free memory


def describe_loss(loss: Loss) -> str:
    parts = []
    if count := len(loss.skipped_layers):
        parts.append(f"{count} layer{'s' * (count > 1)} skipped")
    if loss.requant:
        parts.append(f"{loss.requantised_share:.0%} of the layers' weights requantised to {loss.requant}")
    return " and ".join(parts) or "nothing left out"


def describe_price(price: Price) -> str:
    return (
        f"perplexity {format_figure(price.plain_perplexity, 4)} "
        f"becomes {format_figure(price.perplexity, 4)}, "
        f"KL divergence {price.kl:.3g}, the same likeliest token {price.top1:.1%} of the time, "
        f"over {price.tokens} tokens"
    )


def price_line(loss: Loss, prices: Sequence[Price]) -> str:
    if not loss:
        return "The lossy options change nothing in this plan."

    def distance(price: Price) -> float:
        same = (price.loss.skipped_layers, price.loss.requant) == (loss.skipped_layers, loss.requant)
        return abs(price.loss.requantised_share - loss.requantised_share) if same else 1

    nearest = min(prices, key=distance, default=None)
    if nearest is None or distance(nearest) > _SAME_SHARE:
        return f"Lossy: {describe_loss(loss)}. The cost is unmeasured: give `ntx eval` the same options."
    share = f" at {nearest.loss.requantised_share:.0%}" if distance(nearest) >= 0.005 else ""
    return f"Lossy: {describe_loss(loss)}. Measured{share}: {describe_price(nearest)}."
