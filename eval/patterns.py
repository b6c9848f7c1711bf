"""The prototype's evaluation: where a request's time goes, what runs abroad, and how labels spread."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from statistics import mean, median
from typing import Any

from eval import plots
from eval.cases import CASES, TWO_DOMAINS, serve
from eval.report import Report
from eval.samples import number
from eval.servers import Request, requests
from lab import Trace

Event = dict[str, Any]
REQUESTS = 20
# Its table 5.1: seconds at home, abroad and moving.
PUBLISHED_TIMES = {
    "tls-key": (2.506, 5.242, 4.208),
    "ticket-key": (5.394, 0.235, 4.230),
    "njs-script": (6.383, 1.207, 5.316),
    "auth-webdav": (6.180, 0.412, 5.228),
}
# Its table 5.2: the customer's labelled bytes at most, and at the start of a request.
PUBLISHED_LABELS = {
    "tls-key": (12324, 3560),
    "ticket-key": (604, 106),
    "njs-script": (230, 200),
    "auth-webdav": (209, 92),
    "waf/tls-key": (12294, 3560),
    "waf/njs-script": (230, 191),
}
CUSTOMERS = {
    "tls-key": "tls-key",
    "ticket-key": "ticket-key",
    "njs-script": "script",
    "auth-webdav": "passwords",
}


def measure(report: Report) -> None:
    times, places, labels, panels = [], [], [], {}
    for name, case in list(CASES.items())[: report.size(len(CASES), 1)]:
        with ExitStack() as labs:
            server = serve(labs, case, TWO_DOMAINS, trace=True)
            made = requests(server.lab.cdn, *case.options, "-n", REQUESTS)
            events = Trace(server.lab.directory / "trace.jsonl").events()
        moves = [during(request, events, "migrate") for request in made]
        parts = [median(part) for part in zip(*map(divide, made, moves), strict=True)]
        published = shares(PUBLISHED_TIMES[name], 1e3) if name in PUBLISHED_TIMES else ""
        times.append([name, number(median(map(len, moves))), shares(parts), published])

        leaving, returning = (
            [move for some in moves for move in some if move[end] == "cdn"] for end in ("from", "to")
        )
        releases = [release for request in made for release in during(request, events, "release")]
        places.append([name, *map(functions, (leaving, releases, returning))])

        counts = labelled_bytes(events, CUSTOMERS[name.removeprefix("waf/")])
        panels[name] = by_request(counts, made)
        resting = [[size for time, size in counts if time <= request.start][-1] for request in made]
        ours = max(size for _, size in counts), round(mean(resting))
        labels.append([name, *map(number, (*ours, *PUBLISHED_LABELS[name]))])

    split = "at home / abroad / moving, ms"
    report.table(["Use case", "Moves a request", f"Time {split}", f"The prototype's {split}"], times)
    report.table(["Use case", "Leaves home in", "Releases from", "Comes home in"], places)
    report.table(
        [
            "Use case",
            "Labelled bytes at most",
            "Between requests",
            "The prototype's at most",
            "Between requests",
        ],
        labels,
    )
    plots.timelines(
        report.plot("labels", "The customer's labelled bytes over time"),
        panels,
        "requests, after start-up",
        "bytes",
    )


def during(request: Request, events: list[Event], kind: str) -> list[Event]:
    return [
        e for e in events if e["event"] == kind and 0 <= e["time"] - request.start <= request.latency / 1e3
    ]


def divide(request: Request, moves: list[Event]) -> tuple[float, float, float]:
    """Its milliseconds at home, abroad and moving."""
    visits = list(zip(moves[::2], moves[1::2], strict=False))
    away = 1e3 * sum(back["time"] + back["arriving"] - out["time"] + out["departing"] for out, back in visits)
    abroad = 1e3 * sum(back["abroad"] for _, back in visits)
    return request.latency - away, abroad, away - abroad


def shares(parts: Iterable[float], scale: float = 1) -> str:
    return " / ".join(number(part * scale) for part in parts)


def functions(events: list[Event]) -> str:
    """Those in which these events happened, the commonest first."""
    names = Counter(event["function"].split(" (")[0].split("+")[0] for event in events)
    return ", ".join(f"`{name}`" for name, _ in names.most_common())


def labelled_bytes(events: list[Event], secret: str) -> list[tuple[float, int]]:
    """Each count of one secret's bytes, with its time."""
    counts = (event for event in events if event["event"] == "labels")
    return [(count["time"], count["secrets"].get(secret, {"bytes": 0})["bytes"]) for count in counts]


def by_request(counts: list[tuple[float, int]], made: list[Request]) -> list[tuple[float, int]]:
    """The same with time measured in requests, and start-up squeezed into the five before the first."""
    edges = [counts[0][0], *(request.start for request in made), made[-1].start + made[-1].latency / 1e3]
    places = [-5, *range(len(made) + 1)]

    def place(time: float) -> float:
        n = bisect(edges, time) - 1
        return places[n] + (places[n + 1] - places[n]) * (time - edges[n]) / (edges[n + 1] - edges[n])

    points = [(place(time), size) for time, size in counts if time < edges[-1]]
    return [*points, (len(made), points[-1][1])]
