"""What Husk made of a model's products with quantized weights."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Product:
    """One matrix product with a quantized weight, or one lookup of its rows."""

    #: The weight, as the model's code would name it.
    name: str
    #: Its output and input features.
    shape: tuple[int, int]
    #: The user's "file:line" that computes the product.
    source: str
    #: "product" or "embedding".
    kind: str = "product"
    #: For a fused product: how the weight is packed, the bits that each of its elements takes with
    #: its share of the scales, and the kernel that reads it.
    format: str | None = None
    bits: float | None = None
    kernel: str | None = None
    #: For one that has no packed copy, whether it is unfused or decoded in tiles: why, and what to
    #: change, and the operator and the "file:line" that are the cause.
    reason: str | None = None
    op: str | None = None
    op_source: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table."""

    fused: list[Product]
    unfused: list[Product]
    #: The memory that the packed copies of the weights take.
    packed_bytes: int = 0
    #: Why the function itself runs in Python, if it does.
    fallback: str | None = None
    #: Why each new size needs a new trace, if sizes were to be symbolic and are not.
    specialized: str | None = None
    #: If it does: the modules and the weights whose calls beneath it are compiled on their own.
    regions: list[str] = dataclasses.field(default_factory=list)
    #: The operators that a call leaves to libtorch, with repeats. Views don't count. For a saved
    #: program they are those of each entry point's call with the smallest fixed sizes, such as one
    #: token.
    library_ops: list[str] = dataclasses.field(default_factory=list)
    #: The memory of the model's own tensors. A saved program has none.
    model_bytes: int = 0

    def summary(self) -> str:
        if self.fallback and not self.regions:
            return f"Nothing is compiled: {self.fallback}"
        total = len(self.fused) + len(self.unfused)
        text = f"{len(self.fused)} of {total} quantized products fused"
        if self.fused:
            text += f", {_spell(self.packed_bytes)} packed"
        if self.fallback:
            text += f"\nThe function runs in Python: {self.fallback}"
            text += f"\nCompiled beneath it: {', '.join(self.regions)}"
        if self.specialized:
            text += f"\nSizes are not symbolic: {self.specialized}"
        return text

    def __repr__(self) -> str:
        rows = [("weight", "shape", "bits", "result")]
        for product in (*self.fused, *self.unfused):
            shape = "{} x {}".format(*product.shape)
            if product.kernel:
                bits, result = f"{product.bits:.3g}", f"fused: {product.format} ({product.kernel})"
                result += f"; it is not packed, since {product.reason}" if product.reason else ""
            else:
                bits, result = "", f"unfused: {product.reason}"
            rows.append((product.name, shape, bits, result))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        lines = ["  ".join(map(str.ljust, row, [*widths, 0])) for row in rows]
        lines = [*(lines if len(rows) > 1 else []), self.summary()]
        if self.model_bytes and self.packed_bytes:
            lines.append(
                f"The model's own tensors take {_spell(self.model_bytes)}, "
                f"and Husk's packed copies {self.packed_bytes / self.model_bytes:.0%} more"
            )
        return "\n".join(lines)


def _spell(size: int) -> str:
    return f"{size / 1e6:.3g} MB" if size < 999.5e6 else f"{size / 1e9:.3g} GB"
