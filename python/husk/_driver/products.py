"""Puts into words what became of a product with a quantized weight."""

import dataclasses

from husk._base import obstacles
from husk._base.schema import CodedPlane, Coding, Layout, PlaneType, WeightUse
from husk.report import Product

_CODINGS = {Coding.INTEGER: "int{}", Coding.E4M3: "float8 e4m3", Coding.E5M2: "float8 e5m2"}
_CODINGS |= {Coding.E8M0: "e8m0"}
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
    if not (use.kernel or use.obstacle):
        return dataclasses.replace(product, reason="the program has not been called yet")
    if use.obstacle:
        problem, advice = explain_obstacle(use)
        reason = f"{problem}; {advice}" if advice else problem
        product = dataclasses.replace(product, reason=reason, op=use.op, op_source=use.op_line)
    if not use.kernel:
        return product
    if not use.layout:
        described, bits = "decoded in tiles from its own tensors", use.bits
    elif use.layout.coding is Coding.SPARSE:
        described, bits = "sparse correction", use.bits
    else:
        described, bits = describe_layout(use.layout, use.columns)
    described += (
        ", beside a correction" * use.is_corrected + ", one of several factors" * use.is_rotated
    )
    return dataclasses.replace(product, format=described, bits=bits, kernel=use.kernel)


def explain_obstacle(use: WeightUse) -> obstacles.Explanation:
    """Why a weight has no packed copy."""
    assert use.obstacle
    problem, advice = obstacles.explain(use.obstacle)
    problem += f", at {use.op} ({use.op_line})"
    if use.undecoded_op:
        problem += f", and no kernel can compute {use.undecoded_op} ({use.undecoded_line})"
    return obstacles.Explanation(problem, advice)


def _describe_codes(codes: Layout | CodedPlane) -> str:
    return _CODINGS.get(codes.coding, "{}-bit table").format(codes.bits)


def describe_layout(layout: Layout, columns: int) -> tuple[str, float]:
    """The format of a weight with `columns` inputs, and the bits that each element takes."""
    parts, bits = [_describe_codes(layout)], float(layout.bits)
    if book := layout.book:
        parts[0] += f" in a book of {2**book.bits} vectors of {book.columns}"
        parts[0] += " with signs" * bool(book.signs)
        bits = book.bits / book.columns + book.signs / 8

    groups = -(-columns // (layout.group or columns))
    runs = -(-groups // (layout.run or groups))
    fine, coarse = [], []
    for name, plain, coded in (
        ("scale", layout.scale, layout.coded_scale),
        ("zero", layout.zero, layout.coded_zero),
        ("offset", layout.offset, layout.coded_offset),
    ):
        if plain:
            fine.append(f"{_PLANE_TYPES[plain][0]} {name}")
            bits += _PLANE_TYPES[plain][1] * groups / columns
        elif coded:
            fine.append(f"{_describe_codes(coded)} {name}")
            coarse += [_PLANE_TYPES[own] for own in (coded.scale, coded.offset) if own]
            bits += coded.bits * groups / columns
    if fine:
        parts.append(
            " and ".join(fine) + (f" per group of {layout.group}" if layout.group else " per row")
        )
    if coarse:
        names = " and ".join(dict.fromkeys(name for name, _ in coarse))
        parts.append(f"scaled in {names} per {layout.run * layout.group or 'row'}")
    parts += ["permuted inputs"] * layout.has_order + ["a factor per input"] * layout.has_factors
    return ", ".join(parts), bits + sum(width for _, width in coarse) * runs / columns
