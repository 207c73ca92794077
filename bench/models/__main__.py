"""Times whole models beside their peers. `make bench ONLY=models` builds what this needs."""

import argparse
import re

import halftile as ht

from .. import environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.models", description=__doc__)
    parser.add_argument("--rows", type=re.compile, default="", help="a pattern in a row's name")
    chosen = parser.parse_args().rows
    environment.establish(ht.get_num_threads(), tune_malloc=False)

    from .report import run  # loads the peers, which must find the environment in place

    run(chosen)


main()
