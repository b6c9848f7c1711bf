"""Runs one module of CPython's tests: `cpython.py MODULE REPORT`.

The report says, for each case, what went wrong or why it was skipped: nothing if it passed.
"""

import json
import re
import sys
import unittest
from pathlib import Path

from test import support

# Socket families that a network namespace does not confine.
UNCONFINED = re.compile("VSOCK|QIPCRTR|Bluetooth")


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


def main(module, report):
    support.use_resources, support.verbose = [], 0
    loaded = cases(unittest.defaultTestLoader.loadTestsFromName(f"test.{module}"))
    chosen = [case for case in loaded if not UNCONFINED.search(case.id())]
    problems = {case.id(): ["no verdict"] for case in chosen}

    class Result(unittest.TestResult):
        def addSuccess(self, case):
            problems[case.id()] = []

    result = Result()
    unittest.TestSuite(chosen).run(result)
    for case, text in result.errors + result.failures + result.skipped:
        whole = getattr(case, "test_case", case)  # Of a subtest.
        problems.setdefault(whole.id(), []).append(text)
    Path(report).write_text(json.dumps({name.removeprefix("test."): why for name, why in problems.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
