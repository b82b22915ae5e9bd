"""Judges one random format. `tools/dev sweep formats` runs these for thousands."""

import torch

import husk
import upstream
from support import ANY_ROWS, BOUNDS, error_in_norm


def check_products(model, device="cpu", row_counts=(1, 2, 5, 37)):
    """Gives the report."""
    x = torch.randn(2, model.in_features, dtype=model.dtype, device=device)
    program = husk.export(model, (x,), dynamic_shapes=ANY_ROWS)
    report = program.report()
    assert report.fused and not report.unfused, (model, report)
    for rows in row_counts:
        x = torch.randn(rows, model.in_features, dtype=model.dtype, device=device)
        error = error_in_norm(program(x), model(x, torch.float64))
        assert error <= BOUNDS[model.dtype], (model, rows, error, report)
    return report


def check_gradient(model, device="cpu"):
    with torch.enable_grad():
        x = torch.randn(5, model.in_features, dtype=model.dtype, device=device, requires_grad=True)
        result = husk.jit(model)(x)
        tangent = torch.randn_like(result)
        (actual,) = torch.autograd.grad(result, x, tangent)
    error = error_in_norm(actual, tangent.double() @ model.dequantize().double())
    assert error <= BOUNDS[model.dtype], (model, error)


def check_in_linalg(model):
    """Both the user's ops, and what fusion makes of them."""
    x = torch.randn(2, model.in_features, dtype=model.dtype)
    for stage in ("desugared", "fused"):
        upstream.check(model, x, stage=stage)
