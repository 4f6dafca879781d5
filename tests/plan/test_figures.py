import pytest

from ntx.figures import format_figure


@pytest.mark.parametrize(
    ("value", "digits", "shown"),
    [
        (0.04781, 3, "0.0478"),
        (99.97, 3, "100"),
        (1290.4, 3, "1,290"),
        (7.7824, 4, "7.782"),
        (33310, 4, "33,310"),
    ],
)
def test_a_figure_has_no_exponent(value, digits, shown):
    assert format_figure(value, digits) == shown
