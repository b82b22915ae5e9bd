"""Puts a `#husk.layout` into words."""

import re

_PLANES = ("scale", "zero", "offset")
_FLOATS = {"e4m3": "float8 e4m3", "e5m2": "float8 e5m2"}


def describe_layout(layout: str, columns: int) -> tuple[str, float]:
    """The format of a weight with `columns` inputs, and the bits that each element takes."""
    fields = dict(re.findall(r'(\w+) = "?([-\w]+)', layout))
    bits, group = int(fields["bits"]), int(fields["group"])
    coding = fields.get("coding")
    parts = [_FLOATS.get(coding, f"{bits}-bit table") if coding else f"int{bits}"]

    types = {name: fields[name] for name in _PLANES if name in fields}
    if types:
        planes = " and ".join(f"{dtype} {name}" for name, dtype in types.items())
        parts.append(f"{planes} per group of {group}" if group else f"{planes} per row")
    if "order" in fields:
        parts.append("permuted inputs")
    if "factors" in fields:
        parts.append("a factor per input")

    plane_bits = sum(int(re.sub(r"\D", "", dtype)) for dtype in types.values())
    groups = -(-columns // (group or columns))
    return ", ".join(parts), bits + plane_bits * groups / columns
