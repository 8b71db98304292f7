"""Lets `python -m jaxoff` stand for the `jaxoff` command."""

import sys

from jaxoff.cli.main import command

if __name__ == "__main__":
    sys.exit(command())
