"""`spin view` on a generated trace: writing the page, opening it in Chromium, and drawing while zooming."""

import subprocess
import tempfile
import time
from pathlib import Path

from eval.report import Report
from eval.samples import MIB, percentile, spread
from lab.deployment import SPIN
from lab.viewer import chromium, generate_trace

# Zooms all the way in and out again, a step a frame, and gives each frame's milliseconds.
ZOOMING = """async () => {
    const [frame, times] = [() => new Promise(requestAnimationFrame), []];
    for (const key of "+".repeat(20) + "-".repeat(20)) {
        const start = performance.now();
        document.dispatchEvent(new KeyboardEvent("keydown", { key }));
        await frame();
        times.push(performance.now() - start);
    }
    return times;
}"""


def measure(report: Report) -> None:
    events = report.size(1_000_000, 50_000)
    with tempfile.TemporaryDirectory() as directory, chromium() as browser:
        trace, html = Path(directory, "trace.jsonl"), Path(directory, "trace.html")
        generate_trace(trace, events)
        page, start = browser.new_page(viewport={"width": 1440, "height": 900}), time.monotonic()
        subprocess.run([SPIN, "view", trace, "-o", html], check=True, timeout=300)
        written = time.monotonic()
        page.goto(html.as_uri(), timeout=300_000)
        page.wait_for_selector("#table tr", timeout=300_000)
        opened = time.monotonic()
        frames = page.evaluate(ZOOMING)
        sizes = [path.stat().st_size / MIB for path in (trace, html)]
    report.table(
        ["Events", "Trace, MiB", "Page, MiB", "Writing, s", "Opening, s", "A frame, ms", "p95"],
        [[f"{events:,}", *sizes, written - start, opened - written, spread(frames), percentile(frames, 95)]],
    )
    report.at_most(f"Viewing {events:,} events, from the command to the picture", opened - start, 10, "s")
