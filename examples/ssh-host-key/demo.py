"""sshd completes a login with a host key that only another host has: `make example NAME=ssh-host-key`."""

from lab import Deployment, Lab, LabError, Search
from lab.hosts import main
from lab.show import step, whereabouts
from lab.sshd import POLICY, HostKey, Sshd


def demo() -> None:
    with Lab() as lab:
        key = HostKey(lab.customer)
        deployment = Deployment(lab, POLICY)
        deployment.serve()
        with step(deployment, "sshd starts on the CDN"):
            sshd = Sshd(lab.cdn, key, deployment.spin()).ready()
        with step(deployment, "ssh guest@localhost id, with strict checking of the host key"):
            login = sshd.ssh("id")
            if login.returncode:
                raise LabError(f"the login failed:\n{login.stderr}{sshd.process.output()}")
            print(f"  {login.stdout.strip()}")
        whereabouts(lab, Search(key.secret_numbers()))


if __name__ == "__main__":
    main(demo)
