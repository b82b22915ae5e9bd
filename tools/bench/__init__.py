"""The demo and the benchmarks behind `tools/dev demo` and `tools/dev bench`."""
