"""Runs the compiler on a trace, and keeps the programs that it gives."""
