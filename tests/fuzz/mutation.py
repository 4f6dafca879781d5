"""Changes that get further into a parser than random bytes do."""

import contextlib
import json
import math

_ODD_VALUES = [
    *[None, True, False, 0, -1, 1, 2, 3, 2**31, 2**64, 10**400, 0.5, 5e-324, 1e38, math.inf, math.nan],
    *["", " ", "\0", "\ud800", "é", "../x", "x" * 300, [], {}, [[]], [None], [""], [0], {"": None}],
]


def mutate(target, data, dice, mutate_bytes):
    if target.is_json and dice.random() < 0.8:
        with contextlib.suppress(ValueError, RecursionError):
            return _mutate_json(json.loads(data), json.loads(dice.choice(target.seeds)), dice)
    if target.words and dice.random() < 0.3:
        at, word = dice.randint(0, len(data)), dice.choice(target.words)
        return data[:at] + word + data[at + dice.choice([0, len(word)]) :]
    return mutate_bytes(data)


def odd_variants(data):
    """A JSON document with each odd value in each place. Chance takes minutes to get round to some."""
    root = [json.loads(data)]
    for holder, key in list(_places(root)):
        kept = holder[key]
        for value in _ODD_VALUES:
            holder[key] = value
            yield json.dumps(root[0]).encode()
        holder[key] = kept


def _mutate_json(document, donor, dice):
    """Drops one value, or replaces or joins it with an odd one or a part of `donor`."""
    root = [document]
    holder, key = dice.choice(list(_places(root)))
    giver, given = dice.choice(list(_places([donor])))
    value = dice.choice([dice.choice(_ODD_VALUES), giver[given]])
    match dice.randrange(5):
        case 0 if holder is not root:
            del holder[key]
        case 1 if isinstance(holder, dict):
            holder[str(given)] = value
        case 1:
            holder.append(value)
        case _:
            holder[key] = value
    return json.dumps(root[0]).encode()


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)
