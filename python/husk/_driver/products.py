"""Puts into words what became of a product with a quantized weight."""

import dataclasses

from husk._base import obstacles
from husk._base.schema import Coding, Layout, PlaneType, WeightUse
from husk.report import Product

_CODINGS = {Coding.INTEGER: "int{}", Coding.E4M3: "float8 e4m3", Coding.E5M2: "float8 e5m2"}
#: The name and the bits of each.
_PLANE_TYPES = {
    PlaneType.I8: ("i8", 8),
    PlaneType.U8: ("ui8", 8),
    PlaneType.BF16: ("bf16", 16),
    PlaneType.F16: ("f16", 16),
    PlaneType.F32: ("f32", 32),
}


def describe_product(name: str, use: WeightUse) -> Product:
    kind = "embedding" if use.is_lookup else "product"
    product = Product(name, (use.rows, use.columns), use.line, kind)
    if use.kernel and use.layout:
        described, bits = describe_layout(use.layout, use.columns)
        return dataclasses.replace(product, format=described, bits=bits, kernel=use.kernel)
    if not use.obstacle:
        return dataclasses.replace(product, reason="the program has not been called yet")
    problem, advice = explain_unfused(use)
    reason = f"{problem}; {advice}" if advice else problem
    return dataclasses.replace(product, reason=reason, op=use.op, op_source=use.op_line)


def explain_unfused(use: WeightUse) -> obstacles.Explanation:
    assert use.obstacle
    problem, advice = obstacles.explain(use.obstacle)
    return obstacles.Explanation(f"{problem}, at {use.op} ({use.op_line})", advice)


def describe_layout(layout: Layout, columns: int) -> tuple[str, float]:
    """The format of a weight with `columns` inputs, and the bits that each element takes."""
    parts = [_CODINGS.get(layout.coding, "{}-bit table").format(layout.bits)]
    planes = {"scale": layout.scale, "zero": layout.zero, "offset": layout.offset}
    types = {name: _PLANE_TYPES[own] for name, own in planes.items() if own}
    if types:
        names = " and ".join(f"{dtype} {name}" for name, (dtype, _) in types.items())
        parts.append(f"{names} per group of {layout.group}" if layout.group else f"{names} per row")
    parts += ["permuted inputs"] * layout.has_order + ["a factor per input"] * layout.has_factors

    groups = -(-columns // (layout.group or columns))
    plane_bits = sum(bits for _, bits in types.values())
    return ", ".join(parts), layout.bits + plane_bits * groups / columns
