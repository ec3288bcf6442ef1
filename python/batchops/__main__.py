"""The command line: `python -m batchops demo` and `python -m batchops check`."""

import argparse
import sys

from batchops._cli.check import check
from batchops._cli.demo import demo


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m batchops")
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (demo, check):
        summary = command.__doc__
        commands.add_parser(command.__name__, help=summary, description=summary).set_defaults(
            run=command
        )
    return 0 if parser.parse_args().run() else 1


if __name__ == "__main__":
    sys.exit(main())
