"""WebDAV servers whose passwords and files are on another host: `make example NAME=webdav`."""

from lab import Deployment, Lab, LabError, Search
from lab.hosts import main
from lab.show import step, whereabouts
from lab.webdav import POLICY, SERVERS, Dav

REQUESTS = [
    ("MKCOL", "/notes/", []),
    ("PUT", "/notes/draft", ["--data-binary", "Hello."]),
    ("MOVE", "/notes/draft", ["--header", "Destination: /notes/final"]),
    ("GET", "/notes/final", []),
    ("DELETE", "/notes/", []),
]


def demo() -> None:
    for server in SERVERS:
        with Lab() as lab:
            deployment = Deployment(lab, POLICY)
            deployment.serve()
            dav = Dav(lab, server, deployment.spin()).ready()
            for method, path, options in REQUESTS:
                with step(deployment, f"{server}: {method} {path}"):
                    status, body = dav.request(method, path, *options)
                    if status >= 300:
                        raise LabError(f"the request failed with {status}:\n{dav.process.output()}")
                    print(f"  {status} {body}")
            with step(deployment, f"{server}: a wrong password"):
                print(f"  {dav.request('GET', '/', password='wrong')[0]}")
            whereabouts(lab, Search(dav.secrets))


if __name__ == "__main__":
    main(demo)
