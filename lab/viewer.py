"""Debian's Chromium, for the pages of `spin view`, and a large trace to show in it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from lab.hosts import LabError

WORKERS = 4
EVENTS_A_VISIT = 5


@contextmanager
def chromium() -> Iterator[Browser]:
    program = shutil.which("chromium")
    if not program:
        raise LabError("chromium is not on PATH; run `make browser`")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        try:
            yield browser
        finally:
            browser.close()


def generate_trace(path: Path, events: int) -> int:
    """Writes what a busy keyless server would, with at least so many events. Returns the number of moves."""
    visits = -(-events // EVENTS_A_VISIT)
    names = [f'"pid":{100 + worker},"process":"{worker:012x}"' for worker in range(WORKERS)]
    where = '"function":"BN_num_bits (libcrypto.so.3+0xe5f40)","instruction":"or","stack":1,"labelled":896'
    with path.open("w") as file:

        def write(event: str, name: str, time: float, fields: str) -> None:
            file.write(f'{{"event":"{event}",{name},"time":{time:.9f},{fields}}}\n')

        for name in names:
            write("start", name, 0, '"version":1,"domain":"cdn","home":"cdn","program":"nginx","wall":1.7e9')
            write("stack", name, 0, '"id":1,"frames":["BN_num_bits (libcrypto.so.3+0xe5f40)"]')
        for visit in range(visits):
            turn, worker = divmod(visit, WORKERS)
            name, begin = names[worker], turn * 4e-3
            home = 1e-3 + (turn * 7919 + worker * 613) % 1500 * 1e-6
            out, back = begin + home + 1e-4, begin + 3.9e-3
            write("run", name, begin + home, f'"seconds":{home:.9f},"tracked":2e-4,"stretches":7')
            sizes = f'"bytes":{20000 + visit % 9000},"pages":40,{where}'
            route = f'"from":"cdn","to":"customer","epoch":{2 * turn + 1},"cause":"bytes of tls-key"'
            write("migrate", name, out, f'{route},{sizes},"departing":1e-4')
            write("labels", name, back, f'"secrets":{{"tls-key":{{"bytes":{896 + turn % 64},"pages":3}}}}')
            route = f'"from":"customer","to":"cdn","epoch":{2 * turn + 2},"cause":"write"'
            write("migrate", name, back, f'{route},{sizes},"arriving":1e-4,"abroad":{back - out - 2e-4:.9f}')
            release = (
                f'"function":"EVP_DigestSignFinal","secrets":["tls-key"],"bytes":256,"epoch":{2 * turn + 2}'
            )
            write("release", name, back + 1e-4, release)
        for name in names:
            write("exit", name, -(-visits // WORKERS) * 4e-3, '"status":0')
    return 2 * visits
