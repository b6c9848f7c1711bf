"""nginx resumes sessions with a ticket key that only another host has: `make example NAME=ticket-key`."""

from lab import Deployment, Lab, Search
from lab.hosts import main
from lab.show import step, whereabouts
from lab.tickets import POLICY, handshake, serve, ticket_key


def demo() -> None:
    with Lab() as lab:
        key = ticket_key(lab.customer)
        deployment = Deployment(lab, POLICY)
        deployment.serve()
        with step(deployment, "nginx starts on the CDN"):
            site = serve(lab, deployment.spin())
        for version in ("1.2", "1.3"):
            session = lab.directory / f"session-{version}"
            for title, option in (("A full handshake", "-sess_out"), ("With its ticket", "-sess_in")):
                with step(deployment, f"{title}, in TLS {version}"):
                    print(f"  {handshake(site, version, option, session)} session")
        whereabouts(lab, Search({"ticket key": key[16:]}))


if __name__ == "__main__":
    main(demo)
