"""Reading the viewer's page as a user would. tests/traces has a stored run of keyless nginx."""

import json
import select
import subprocess
from contextlib import contextmanager
from pathlib import Path

from guest import SPIN

HOME_TRACE, OWNERS_TRACE = (
    Path(__file__).parents[1] / f"traces/{name}.jsonl" for name in ("cdn", "customer")
)
UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}

# For each of the style sheet's colours, a point of the timeline that has it.
PIXELS = """names => {
    const canvas = document.querySelector("#canvas"), box = canvas.getBoundingClientRect();
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return Object.fromEntries(names.map(name => {
        const probe = document.body.appendChild(document.createElement("i"));
        probe.style.color = `var(--${name})`;
        const rgb = getComputedStyle(probe).color.match(/\\d+/g), found = [];
        probe.remove();
        for (let at = 0; at < data.length; at += 4)
            if (data[at + 3] == 255 && rgb.every((part, n) => data[at + n] == part)) found.push(at / 4);
        const median = numbers => numbers.sort((a, b) => a - b)[numbers.length >> 1];
        const x = median(found.map(at => at % canvas.width));
        const y = median(found.filter(at => at % canvas.width == x)) / canvas.width;
        return [name, found.length ? [box.x + x, box.y + y] : null];
    }));
}"""


def settle(page):
    page.evaluate("new Promise(requestAnimationFrame)")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settle(page)


def text(page, selector):
    settle(page)
    return page.inner_text(selector)


def table(page, name):
    page.locator("#tabs button", has_text=name).click()
    return rows(page)


def rows(page):
    settle(page)
    return [row.split("\t") for row in page.locator("#table tbody tr").all_inner_texts()]


def drawn(page, *colours):
    """Those of the colours that the timeline has, and a point of each."""
    settle(page)
    return {name: point for name, point in page.evaluate(PIXELS, list(colours)).items() if point}


def phases(page):
    settle(page)
    names, times = (page.locator(f".phases {cells}").all_inner_texts() for cells in ("th", ".number"))
    return dict(zip(names, times, strict=True))


def events(trace):
    return [json.loads(line) for line in trace.read_text().splitlines()]


def rewritten(trial, trace, change):
    lines = (json.dumps(event | change(event)) + "\n" for event in events(trace))
    return trial.file(f"changed-{trace.name}", "".join(lines).encode())


def written(page):
    """The text on the timeline, in the order that it was drawn."""
    settle(page)
    return page.evaluate("written")


def seconds(time):
    number, unit = time.split()
    return float(number) * UNITS[unit]


@contextmanager
def serving(*traces):
    with subprocess.Popen([SPIN, "view", *traces], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert select.select([server.stdout], [], [], 60)[0]
            yield server.stdout.readline().strip()
        finally:
            server.terminate()
