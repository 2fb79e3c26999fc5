"""`python -m sageattn`: a demonstration, a bug report's facts, a self-test and timings."""

import argparse

from . import bench, check, demo, info, tune


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m sageattn",
        description="With no command, runs attention once and compares it with SDPA.",
    )
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("info", help="print the GPU, the build and its kernels, for a bug report")
    commands.add_parser("check", help="test every kind of call, and the installation")
    bench.add_arguments(commands.add_parser("bench", help="time each precision beside SDPA"))
    tune.add_arguments(commands.add_parser("tune", help="time this GPU at length, for `auto`"))

    options = parser.parse_args(arguments)
    if options.command == "bench":
        return bench.run(options.shapes, options.json)
    if options.command == "tune":
        return tune.run(options.head_dims)
    return {None: demo.run, "info": info.run, "check": check.run}[options.command]()
