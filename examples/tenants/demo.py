"""Three tenants behind one CDN: by calls from one nginx, by moving one nginx, and by moving an nginx each."""

from lab import Lab, Search
from lab.hosts import main
from lab.tenants import NAMES, Cookie, Tenants


def show(visits: str, exclusive: bool) -> None:
    layout = "An nginx for each tenant" if exclusive else "One nginx for all, with `exclusive: false`"
    print(f"{layout}, and `visits: {visits}`", flush=True)
    with Lab("cdn", *NAMES) as lab:
        tenants = Tenants(lab, exclusive, visits=visits)
        tenants.start()
        cookie = Cookie()
        with tenants.request_in_flight(NAMES[0], cookie):
            for name in NAMES:
                with tenants.deployment.trace.recording() as moves:
                    page = tenants.fetch(name)
                route = " -> ".join(["cdn", *(move.destination for move in moves)])
                print(f"  https://{name}.example/  {page.strip()}  ({route})")
        for name, key in tenants.keys.items():
            print(f"  The {name}'s key is with: {', '.join(tenants.holders(Search(key.secret_numbers())))}")
        seen = tenants.holders(cookie)
        print(f"  A cookie sent to the {NAMES[0]} is with: {', '.join(seen)}\n")


def run() -> None:
    show("call", exclusive=False)
    show("process", exclusive=False)
    show("process", exclusive=True)


if __name__ == "__main__":
    main(run)
