"""`default: deny`, and the list that `spin explain` drafts for it."""

import json
import socket

import pytest
from guest import SPIN, Trial

from lab import Key, Site
from lab.nginx import PAGE, POLICY

PYTHON = ["/usr/bin/python3", "-I", "-S", "-c"]


def test_a_list_drafted_from_one_run_lets_nginx_do_that_and_no_more(lab, deploy):
    deployment = deploy(POLICY)
    key = Key(lab.customer, "P-256")
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    (site.directory / "html/other.html").write_text("not for the public")
    assert site.curl().stdout == PAGE
    site.process.stop()

    with deployment.policy.open("a") as policy:
        policy.write(lab.cdn.run(SPIN, "explain", "--allow", deployment.trace.path).stdout)
    deployment.sprys["cdn"].stop()
    deployment.serve(lab.cdn)
    site.process = lab.cdn.spawn(*site.command)
    assert site.ready().curl().stdout == PAGE
    assert "refused" not in site.process.output()
    assert "403 Forbidden" in site.curl("--request-target", "/other.html").stdout
    assert f'add `{{ path: "{site.directory}/html/other.html" }}` under `allow:`' in site.process.output()


class World(Trial):
    default = "allow"
    allow = ()

    def policy(self):
        path = super().policy()
        path.write_text(
            json.dumps({**json.loads(path.read_text()), "default": self.default, "allow": self.allow})
        )
        return path


ATTEMPTS = """
import os, socket, sys
listed, port, other = sys.argv[1], *map(int, sys.argv[2:])
hidden = f"{listed}/../hidden"
def connect(port, kind=socket.SOCK_STREAM):
    socket.socket(type=kind).connect(("127.0.0.1", port))
for name, attempt in {
    "read": lambda: open(f"{listed}/page").read(),
    "create": lambda: open(f"{listed}/out/new", "w"),
    "connect": lambda: connect(port),
    "look above": lambda: os.stat(f"{listed}/.."),
    "write": lambda: open(f"{listed}/page", "a"),
    "chmod": lambda: os.chmod(f"{listed}/page", 0o644),
    "dots": lambda: open(hidden),
    "stat": lambda: os.stat(hidden),
    "list above": lambda: os.listdir(f"{listed}/.."),
    "relative": lambda: os.open("../hidden", os.O_RDONLY, dir_fd=os.open(listed, os.O_RDONLY)),
    "symlink": lambda: open(f"{listed}/link"),
    "hard link": lambda: os.link(hidden, f"{listed}/out/hard{os.getpid()}"),
    "reopen": lambda: open(f"/proc/self/fd/{os.open(f'{listed}/page', os.O_RDONLY)}", "a"),
    "exec": lambda: os.posix_spawn(f"{listed}/../script", ["script"], {}),
    "other port": lambda: connect(other),
    "datagram": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", port)),
    "bind": lambda: socket.socket().bind(("127.0.0.1", 0)),
    "raw": lambda: socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_UDP),
}.items():
    try:
        attempt()
        print(name)
    except PermissionError:
        pass
"""


@pytest.mark.parametrize("default", ["allow", "deny"])
def test_only_what_is_listed_can_be_reached(tmp_path, default):
    world = World(tmp_path)
    listed = world.file("listed/page", b"page").parent
    (listed / "out").mkdir()
    (listed / "link").symlink_to(world.file("hidden", b"hidden"))
    world.file("script", b"#!/bin/true\n").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [listener.getsockname()[1] for listener in (server, other)]
        world.default = default
        world.allow = [
            *({"path": path} for path in ("/usr/**", "/etc/**", f"{listed}/**")),
            {"path": f"{listed}/out/*", "write": True},
            {"connect": f"127.0.0.1:{ports[0]}"},
        ]
        reached = world.spin("on-demand", *PYTHON, ATTEMPTS, listed, *ports)
    names = reached.stdout.decode().splitlines()
    assert reached.status == 0 and names[:4] == ["read", "create", "connect", "look above"]
    assert len(names) == (4 if default == "deny" else ATTEMPTS.count("lambda"))
