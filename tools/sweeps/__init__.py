"""Long comparisons with eager PyTorch, which CI leaves out."""
