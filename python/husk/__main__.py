"""`python -m husk` is the `husk` command."""

from husk._cli import main

raise SystemExit(main())
