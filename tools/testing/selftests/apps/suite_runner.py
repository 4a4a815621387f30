# SPDX-License-Identifier: GPL-2.0
"""Runs files of rdma-core's test suite, each in a process of its own, and records every case.

The suite's run_tests.py spends ten seconds of an emulated guest on imports, so this imports once
and forks for each file. rdma_core.py is the front end.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import sys
import unittest
from pathlib import Path
from types import ModuleType


def record(report: Path, file: str, case: str, result: str, detail: str = "") -> None:
    with report.open("a") as lines:
        print(json.dumps([file, case, result, detail]), file=lines)


def run_file(report: Path, file: str, module: ModuleType) -> None:
    os.setpgid(0, 0)
    for group in unittest.defaultTestLoader.loadTestsFromModule(module):
        assert isinstance(group, unittest.TestSuite)
        for case in group:
            assert isinstance(case, unittest.TestCase)
            name = case.id().removeprefix(f"{module.__name__}.")
            print(f"{file}.{name}", flush=True)
            result = unittest.TestResult()
            unittest.TestSuite([case]).run(result)
            if not result.wasSuccessful():
                traces = [trace for _, trace in result.errors + result.failures]
                record(report, file, name, "fail", "".join(traces))
            elif result.skipped:
                record(report, file, name, "skip", result.skipped[0][1])
            else:
                record(report, file, name, "pass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", type=Path, required=True, help="rdma-core's tests directory")
    parser.add_argument("--report", type=Path, required=True, help="gets a JSON line per case")
    parser.add_argument("--limit", type=float, required=True, help="seconds for one file")
    parser.add_argument("--files", nargs="+", required=True)
    args, sys.argv[1:] = parser.parse_known_args()

    sys.path[:1] = [str(args.suite), str(args.suite.parent)]
    importlib.import_module("args_parser").parser.parse_args()
    for file in args.files:
        module = importlib.import_module(f"tests.{file}")
        child = multiprocessing.get_context("fork").Process(
            target=run_file, args=(args.report, file, module)
        )
        child.start()
        child.join(args.limit)
        if child.exitcode != 0:
            cause = "timed out" if child.exitcode is None else f"exit status {child.exitcode}"
            record(args.report, file, "process", "fail", cause)
        assert child.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
