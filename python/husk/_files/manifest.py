"""Reads what a .husk file says of itself."""

from husk._base import schema
from husk._base.native import native
from husk._driver.library_ops import list_library_ops
from husk._files.contents import to_bytes
from husk.report import Product, Report


def read_manifest(file: native.ProgramFile) -> schema.Manifest:
    return native.decode(schema.Manifest, file.manifest)


def list_products(manifest: schema.Manifest) -> list[Product]:
    """Each once, however many entry points have it."""
    return [
        Product(
            row.name,
            (row.rows, row.columns),
            row.source,
            row.kind,
            format=row.format or None,
            bits=row.bits or None,
            kernel=row.kernel or None,
            reason=row.reason or None,
            op=row.op or None,
            op_source=row.op_source or None,
        )
        for row in dict.fromkeys(row for entry in manifest.entries for row in entry.report)
    ]


def _measure(variant: schema.Variant) -> tuple[bool, int, int]:
    """Fixed sizes come before free ones, and empty inputs last."""
    sizes = [size for shape in variant.shapes for size in shape.sizes]
    return 0 in sizes, sizes.count(-1), sum(sizes)


def read_report(file: native.ProgramFile) -> Report:
    manifest, tensors = read_manifest(file), file.tensors
    products = list_products(manifest)
    return Report(
        [product for product in products if product.kernel],
        [product for product in products if not product.kernel],
        sum(tensors[name].nbytes for name in manifest.packed),
        library_ops=[
            name
            for entry in manifest.entries
            for name in list_library_ops(to_bytes(tensors[min(entry.variants, key=_measure).code]))
        ],
    )
