"""Writes a folder that checks and times the CUDA kernels on a machine with a GPU."""
