"""`python -m pcx` is the `pcx` command."""

from pcx.cli.main import main

main()
