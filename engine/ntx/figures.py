"""Measured numbers as people read them."""


def format_figure(value: float, digits: int = 3) -> str:
    """Large values are written out whole, never with an exponent."""
    return f"{value:.{digits}g}" if value < 10 ** (digits - 1) else f"{value:,.0f}"
