"""The prototype's evaluation: the cost of each layer, in each of its use cases."""

from contextlib import ExitStack
from statistics import median

from eval import plots
from eval.cases import CASES, CRIU, LAYERS, NATIVE, serve
from eval.report import Report
from eval.samples import number, spread
from eval.servers import latencies

# From the text beside its figure 5.2, for tls-key. It has no tracking on demand, and no warm moves.
PUBLISHED = ["7.3 ms", "525 to 600 ×", "", "just over 600 ×", "", "1,180 ×"]


def measure(report: Report) -> None:
    rows, groups = [], {}
    for name, case in list(CASES.items())[: report.size(len(CASES), 1)]:
        with ExitStack() as labs:
            servers = {layer: serve(labs, case, layer) for layer in LAYERS}
            slowest = {CRIU: servers.pop(CRIU)}
            times = latencies(servers, 3, 15) | latencies(slowest, 2, 2)
        native = times.pop(NATIVE)
        ratios = groups[name] = {layer: [time / median(native) for time in times[layer]] for layer in times}
        rows.append(
            [name, f"{spread(native)} ms", *(f"{number(median(ratios[layer]))} ×" for layer in ratios)]
        )
    report.table(
        ["Use case", *(layer[0].upper() + layer[1:] for layer in LAYERS)],
        [*rows, ["*The prototype's tls-key*", *PUBLISHED]],
    )
    plots.bars(report.plot("layers", "Latency with each layer"), groups, "× native", log=True)
