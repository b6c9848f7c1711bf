"""Stock nginx serves HTTPS on one host with a key that exists only on another. Run it with `make demo`.

It does so twice on the same two hosts: first by moving nginx to the key, and then by calls.
"""

import shlex

from lab import Deployment, Key, Lab, LabError, Move, Search, Site, wait_until
from lab.deployment import REPOSITORY, SPIN
from lab.hosts import main
from lab.nginx import CALLS, PAGE, POLICY, median_latencies
from lab.tenants import Cookie

VIEW = REPOSITORY / "build/trace.html"


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def show(moves: list[Move], most: int = 6) -> None:
    for move in moves[:most]:
        how = "call" if move.is_call else "CRIU" if move.first else "delta"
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
    print(f"  {place:<62} {'FOUND' if found else 'not found'}", flush=True)
    if bool(found) != expected:
        raise LabError(f"the search for {place} gave the wrong answer: {sorted(found)}")


def search_both_hosts(site: Site, lab: Lab, key: Key, moves: bool) -> None:
    """nginx holds another client's unfinished request during a handshake."""
    cookie, search = Cookie(), Search(key.secret_numbers())
    with lab.cdn.connect(80) as other:
        other.sendall(f"GET / HTTP/1.1\r\nCookie: session={cookie.value}\r\n".encode())
        wait_until(lambda: cookie.in_memory([site.process.pid]), "nginx to read the cookie")
        site.curl()
        customers = lab.customer.twins() if moves else lab.customer.executors()
        report(
            f"the key, in the customer's {'twin' if moves else 'executor'}", search.in_memory(customers), True
        )
        report("the key, in any process on the CDN", search.in_memory(lab.cdn.pids()), False)
        report(
            "the key, in the CDN's files", search.in_files(lab.cdn.own_files() + lab.shared_files()), False
        )
        report("another client's cookie, in nginx", cookie.in_memory([site.process.pid]), True)
        report("that cookie, in any process of the customer's", cookie.in_memory(lab.customer.pids()), moves)


def serve(lab: Lab, key: Key, native: Site, moves: bool) -> Deployment:
    deployment = Deployment(lab, POLICY if moves else CALLS)
    deployment.serve(trace=moves)
    with deployment.trace.recording() as loading:
        site = Site(lab, lab.cdn, key, under=deployment.spin())
        print(f"  {shlex.join(map(str, site.command))}", flush=True)
        site.ready()
    print(f"  nginx {'visits the customer to load the key' if moves else 'loads a stand-in for the key'}")
    show(loading)
    for scheme in ("https", "https", "http"):
        fetch(site, deployment, scheme)

    plain, keyless = median_latencies([native, site], rounds=5, requests=20)
    print("\n  Median latency of a request with a full handshake (RSA-2048, X25519, traced)")
    print(f"    native nginx {plain * 1e3:6.2f} ms")
    print(f"    under Spin   {keyless * 1e3:6.2f} ms, {keyless / plain:.1f} times native\n")
    search_both_hosts(site, lab, key, moves)
    for process in (site.process, *deployment.sprys.values()):
        process.stop()
    return deployment


def demo() -> None:
    with Lab() as lab:
        heading("Two hosts: network, mount, PID and time namespaces on one kernel, joined by a veth pair")
        key = Key(lab.customer, "RSA-2048")
        for host in lab.hosts:
            presence = "exists" if host.file(key.path).exists() else "does not exist"
            print(f"  {host.name:<8} {host.address}  {key.path} {presence}")
        native = Site(lab, lab.customer, key).ready()

        heading("`visits: process`: nginx moves to the customer for each signature, by CRIU and then deltas")
        first = serve(lab, key, native, moves=True)
        traces = [
            first.trace.path.rename(lab.directory / "moving.jsonl"),
            first.owners_trace(lab.customer).path,
        ]

        heading(
            "`visits: call`, the default: the same nginx stays at home, and sends only what is to be signed"
        )
        traces.append(serve(lab, key, native, moves=False).trace.path)
        lab.cdn.run(SPIN, "view", *traces, "-o", VIEW)
    print(f"\nBoth hosts are gone. To see every visit on a timeline, open\n  {VIEW.as_uri()}")


if __name__ == "__main__":
    main(demo)
