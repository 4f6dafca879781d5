"""The real mixture of the tests."""

from tests.support.cache import converted
from tests.support.smol import hub_checkpoint

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def granite_checkpoint():
    return hub_checkpoint(GRANITE)


def granite_converted(quant):
    return converted(granite_checkpoint(), GRANITE.split("/")[1], quant)
