"""The demo and the benchmarks."""

import logging

# Importing torchao logs deprecations, and that it skips extensions which nothing here uses.
for _name in ("torch.utils._pytree", "torchao"):
    logging.getLogger(_name).addFilter(lambda record: record.levelno > logging.WARNING)
