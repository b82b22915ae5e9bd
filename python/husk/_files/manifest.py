"""Reads what a .husk file says of itself."""

from husk._base import schema
from husk._base.native import native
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


def read_report(file: native.ProgramFile) -> Report:
    manifest, tensors = read_manifest(file), file.tensors
    products = list_products(manifest)
    return Report(
        [product for product in products if product.kernel],
        [product for product in products if not product.kernel],
        sum(tensors[name].nbytes for name in manifest.packed),
    )
