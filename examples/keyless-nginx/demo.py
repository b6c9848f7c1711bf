"""Stock nginx serves HTTPS on one host with a key that exists only on another. Run it with `make demo`."""

import shlex

from lab import Deployment, Key, Lab, LabError, Move, Search, Site
from lab.deployment import REPOSITORY, SPIN
from lab.hosts import main
from lab.nginx import PAGE, POLICY, median_latencies

VIEW = REPOSITORY / "build/trace.html"


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def show(moves: list[Move], most: int = 6) -> None:
    for move in moves[:most]:
        how = "CRIU" if move.first else "delta"
        print(
            f"    {move.source:>8} -> {move.destination:<8} {move.bytes:>10,} bytes  {how:<5}  {move.cause}"
        )
    if len(moves) > most:
        print(f"    and {len(moves) - most} more")
    if not moves:
        print("    no moves")


def fetch(site: Site, deployment: Deployment, scheme: str) -> None:
    with deployment.trace.recording() as moves:
        curl = site.curl(scheme=scheme)
    if curl.stdout != PAGE:
        raise LabError(f"{curl.stderr}{site.process.output()}")
    print(f"  curl {scheme}://localhost/  ->  {curl.stdout.strip()}")
    show(moves)


def report(place: str, found: set[str], expected: bool) -> None:
    print(f"  {place:<42} {'FOUND' if found else 'not found'}", flush=True)
    if bool(found) != expected:
        raise LabError(f"the search of {place} gave the wrong answer: {sorted(found)}")


def demo() -> None:
    with Lab() as lab:
        heading("Two hosts: network, mount, PID and time namespaces on one kernel, joined by a veth pair")
        key = Key(lab.customer, "RSA-2048")
        for host in lab.hosts:
            presence = "exists" if host.file(key.path).exists() else "does not exist"
            print(f"  {host.name:<8} {host.address}  {key.path} {presence}")

        heading("nginx starts on the CDN, and visits the customer to load the key")
        deployment = Deployment(lab, POLICY)
        deployment.serve(trace=True)
        site = Site(lab, lab.cdn, key, under=deployment.spin())
        print(f"  {shlex.join(map(str, site.command))}", flush=True)
        site.ready()
        show(deployment.trace.moves())

        heading("A handshake goes to the customer for its signature; plain HTTP stays at home")
        for scheme in ("https", "https", "http"):
            fetch(site, deployment, scheme)

        heading("Median latency of a request with a full handshake (RSA-2048, X25519)")
        native = Site(lab, lab.customer, key).ready()
        plain, keyless = median_latencies([native, site], rounds=5, requests=20)
        print(f"  native nginx {plain * 1e3:6.2f} ms")
        print(f"  under Spin   {keyless * 1e3:6.2f} ms, {keyless / plain:.1f} times native")

        heading("A search for any eight bytes of the key's secret numbers")
        search = Search(key.secret_numbers())
        report("the memory of native nginx", search.in_memory([native.process.pid]), expected=True)
        report("the memory of the customer's twin", search.in_memory(lab.customer.twins()), expected=True)
        report("the memory of every process on the CDN", search.in_memory(lab.cdn.pids()), expected=False)
        report("the CDN's files", search.in_files(lab.cdn.own_files() + lab.shared_files()), expected=False)

        site.process.stop()
        traces = [deployment.trace.path, deployment.owners_trace(lab.customer).path]
        lab.cdn.run(SPIN, "view", *traces, "-o", VIEW)
    print(f"\nBoth hosts are gone. To see every move on a timeline, open\n  {VIEW.as_uri()}")


if __name__ == "__main__":
    main(demo)
