"""`make example NAME=FOLDER`: runs a folder that has no demo.py: its server, with the key elsewhere."""

import sys

from lab import Deployment, Example, Key, Lab, LabError, Search
from lab.hosts import main
from lab.nginx import CALLS
from lab.servers import EXAMPLES

NAMES = sorted([*Example.NAMES, *(path.parent.name for path in EXAMPLES.glob("*/demo.py"))])


def run() -> None:
    if sys.argv[1:] not in ([name] for name in Example.NAMES):
        raise LabError(f"give NAME as one of {', '.join(NAMES)}")
    with Lab() as lab:
        key = Key(lab.customer, "RSA-2048")
        deployment = Deployment(lab, CALLS)
        deployment.serve()
        example = Example(lab, lab.cdn, sys.argv[1], key, under=deployment.spin())
        print(f"cdn$ spin -- {example.server}", flush=True)
        example.ready()
        with deployment.trace.recording() as moves:
            print(f"cdn$ {example.client}\n{example.ask()}\n")
        for move in moves:
            print(f"{move.source:>8} -> {move.destination:<8} {move.bytes:>8,} bytes  {move.cause}")

        search = Search(key.secret_numbers())
        owner, home = search.in_memory(lab.customer.executors()), search.in_memory(lab.cdn.pids())
        print(f"\nThe key in the memory of the customer's executor:  {'FOUND' if owner else 'not found'}")
        print(f"The key in the memory of every process on the CDN: {'FOUND' if home else 'not found'}")
        if home or not owner:
            raise LabError("the key should be with the customer, and nowhere else")


if __name__ == "__main__":
    main(run)
