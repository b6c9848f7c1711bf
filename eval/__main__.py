"""Measures Spin beside native programs and PKCS#11, and writes tables and plots to build/eval/."""

import argparse
import sys
import time
from subprocess import SubprocessError

from eval import (
    audit,
    calls,
    distance,
    footprint,
    handshake,
    labelled,
    layers,
    moves,
    operations,
    patterns,
    profile,
    public,
    reload,
    scale,
    tenants,
    throughput,
    tricks,
    viewer,
    waiting,
)
from eval.report import RESULTS, Report, publish, summary
from lab import LabError
from lab.hosts import main

PARTS = {
    part.__name__.removeprefix("eval."): part
    for part in (
        handshake,
        waiting,
        calls,
        scale,
        operations,
        audit,
        distance,
        throughput,
        public,
        labelled,
        moves,
        footprint,
        tenants,
        reload,
        layers,
        patterns,
        tricks,
        profile,
        viewer,
    )
}


def evaluate() -> None:
    parser = argparse.ArgumentParser(prog="make eval EVAL=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="run these parts alone")
    parser.add_argument("--quick", action="store_true", help="take few samples, of smaller cases")
    parser.add_argument(
        "--publish", action="store_true", help="put each part's latest in docs/performance.md"
    )
    options = parser.parse_args()

    (RESULTS / "plots").mkdir(parents=True, exist_ok=True)
    reports, failed = [], []
    for name in options.only:
        print(f"## {name}\n\n{PARTS[name].__doc__}\n", flush=True)
        report, start = Report(name, options.quick), time.monotonic()
        report.file.unlink(missing_ok=True)
        try:
            PARTS[name].measure(report)
            report.save()
            reports.append(report)
        except (LabError, SubprocessError) as error:
            print(f"error: {error}", file=sys.stderr)
            failed.append(name)
        print(f"({time.monotonic() - start:.0f} s)\n", flush=True)

    print("## targets\n")
    reports.insert(0, summary(reports))
    (RESULTS / "results.md").write_text("".join(f"## {report.name}\n\n{report.text}" for report in reports))
    if failed:
        raise LabError(f"some parts failed; to try them again, give --only {' '.join(failed)}")
    if options.publish:
        publish([Report.saved(name) for name in PARTS])


main(evaluate)
