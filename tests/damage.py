"""Seeded damage to what a reader is given."""

_ODD_VALUES = [None, 1, -1, 1e400, 10**400, True, "", "x", "[", [], [None], [[]], {}, {"type": []}, [{}]]


def damage(value, draw):
    """A copy with one value, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or draw.random() < 0.15:
        return draw.choice(_ODD_VALUES)
    copy = value.copy()
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damage(value[key], draw)
    return copy


def damage_bytes(data, draw):
    """A copy that is cut short, or has a few bytes changed, lost or repeated."""
    start = draw.randrange(len(data))
    stop = start + draw.randint(1, 8)
    middle = draw.choice([draw.randbytes(stop - start), b"", data[start:stop] * 2, None])
    return data[:start] if middle is None else data[:start] + middle + data[stop:]
