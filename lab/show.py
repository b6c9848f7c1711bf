"""What the examples print."""

from collections.abc import Iterator
from contextlib import contextmanager

from lab.deployment import Deployment
from lab.hosts import Lab, LabError
from lab.leaks import Search


@contextmanager
def step(deployment: Deployment, title: str) -> Iterator[None]:
    """Prints a title, and after the block the moves made during it."""
    print(f"\n== {title}", flush=True)
    with deployment.trace.recording() as moves:
        yield
    for move in moves:
        print(f"  {move.source:>8} -> {move.destination:<8} {move.bytes:>10,} bytes  {move.cause}")


def whereabouts(lab: Lab, search: Search) -> None:
    """Searches both hosts for a secret of the customer's."""
    print("\n== A search for any eight bytes of the secret")
    owner = search.in_memory(lab.customer.twins()) | search.in_files(lab.customer.own_files())
    home = search.in_memory(lab.cdn.pids()) | search.in_files(lab.cdn.own_files() + lab.shared_files())
    print(f"  the customer's twins and files:   {'FOUND' if owner else 'not found'}")
    print(f"  the CDN's processes and files:    {'FOUND' if home else 'not found'}")
    if home or not owner:
        raise LabError("the secret should be with the customer, and nowhere else")
