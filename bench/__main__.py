"""Times halftile beside its peers. `make bench` builds what this needs, and runs it."""

import argparse
import re

import halftile as ht

from . import environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--only", action="append", help="a family, or its first word")
    parser.add_argument("--rows", type=re.compile, help='a pattern found in "<group>: <row>"')
    parser.add_argument("--peers", type=lambda names: names.split(","), help='some, or "none"')
    parser.add_argument("--seed", type=int, help="draw cases in place of the fixed ones")
    parser.add_argument("--count", type=int, default=300, help="of the cases drawn")
    parser.add_argument("--seconds", type=float, help="for each round of a timing")
    arguments = parser.parse_args()
    environment.establish(ht.get_num_threads())

    from .run import run  # loads the peers, which must find the environment in place

    raise SystemExit(run(**vars(arguments)))


main()
