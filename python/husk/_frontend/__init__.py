"""The parts of `jit`, the backend, `explain` and `check` that users don't import."""
