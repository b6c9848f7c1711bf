"""Files and sockets that a policy gives to a Spry behave as they do natively."""

import os
import re
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from guest import HOME, LINKINGS, MODES, PEER, SOURCES, SPIN, TIMEOUT, Trial, build

from lab.deployment import policy

MIXED = ["/usr/bin/python3", "-I", "-S", SOURCES / "mixed.py"]
SCENARIOS = re.findall(r"^@scenario\ndef (\w+)", MIXED[-1].read_text(), re.MULTILINE)
ON_DEMAND = "on-demand"
SECRET = b"\x01 and thirty-one more of secret."
POEM = b"Tyger Tyger, burning bright,\nIn the forests of the night;\n"


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


def pin_library(trial, owner=PEER, **fields):
    """Makes a directory that a rule names."""
    library = trial.file("library/poem", POEM).parent
    (library / "link").symlink_to("poem")
    trial.rule(path=library / "**", owner=owner, **fields)
    return library


def pin_sockets(trial, library, owner=PEER):
    """Gives away the addresses that mixed.py uses."""
    for address in ["127.0.0.2:*", "udp://127.0.0.2:*", "[::1]:*", f"unix:{library}/listened"]:
        trial.rule(listen=address, owner=owner)
    for address in ["127.0.0.3:*", "udp://127.0.0.3:*", f"unix:{library}/connected"]:
        trial.rule(connect=address, owner=owner)


def agree_in_library(trial, mode, *command, owner=PEER):
    """Like `agree`, for a command that changes the directory given as its last argument."""
    library = pin_library(trial, owner, write=True)
    pin_sockets(trial, library, owner)
    original = shutil.copytree(library, trial.directory / "original", symlinks=True)
    native = trial.native(*command, library)
    assert native.status == 0 and native.stdout, native
    shutil.rmtree(library)
    original.rename(library)
    outcome = trial.spin(mode, *command, library)
    assert outcome.behaviour == native.behaviour
    assert (outcome.visits(PEER) > 0) == (owner == PEER)
    return outcome


def agree(trial, mode, *command, stdin=b"", status=0):
    """Runs a command that prints something, natively and under Spin, and returns the second outcome."""
    native = trial.native(*command, stdin=stdin)
    assert native.status == status and native.stdout, native
    outcome = trial.spin(mode, *command, stdin=stdin)
    assert outcome.behaviour == native.behaviour
    return outcome


@pytest.mark.parametrize("linking", LINKINGS)
@pytest.mark.parametrize("scenario", ["read_file", "stat_files", "list_directory"])
def test_reading_a_peers_files(trial, mode, scenario, linking):
    outcome = agree(trial, mode, build("resources", linking), scenario, pin_library(trial))
    assert outcome.visits(PEER) > 0


@pytest.mark.parametrize("script", ["cat $0/poem", "sha256sum $0/link", "ls $0", "sort $0/poem | tr a-z A-Z"])
def test_coreutils_on_a_peers_files(trial, mode, script):
    assert agree(trial, mode, "bash", "-c", script, pin_library(trial)).visits(PEER) > 0


def test_writing_a_peers_files(trial, mode):
    def contents(directory):
        return {path.name: path.read_bytes() for path in directory.iterdir()}

    library = pin_library(trial, write=True)
    duplicate = shutil.copytree(library, trial.directory / "duplicate", symlinks=True)
    native = trial.native(build("resources"), "write_files", duplicate)
    outcome = trial.spin(mode, build("resources"), "write_files", library)
    assert outcome.behaviour == native.behaviour == (0, b"", [])
    assert contents(library) == contents(duplicate) == {"poem": POEM, "book": b"First edition\n"}
    assert outcome.visits(PEER) > 0


def test_a_peers_files_are_read_only_by_default(trial, mode):
    library = pin_library(trial)
    outcome = trial.spin(mode, "tee", library / "poem", stdin=b"graffiti")
    assert outcome.status == 1 and b"Permission denied" in outcome.stderr
    assert (library / "poem").read_bytes() == POEM


def shout_back(connection):
    with connection, connection.makefile("rb") as incoming:
        connection.settimeout(TIMEOUT)
        connection.sendall(incoming.read().upper())


def dial(port, guest):
    """Connects to the port that `guest`, a future, is about to listen on."""
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port), TIMEOUT)
        except ConnectionRefusedError:
            assert not guest.done(), guest.result()
            time.sleep(0.02)


@pytest.mark.parametrize("role", ["connect", "listen"])
def test_a_peers_socket(trial, mode, role):
    def converse(run):
        with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
            port = server.getsockname()[1]
            server.settimeout(TIMEOUT)
            if role == "listen":
                server.close()
            trial.rules = [{role: f"127.0.0.1:{port}", "owner": PEER}]
            guest = pool.submit(run, build("resources"), role, port)
            shout_back(dial(port, guest) if role == "listen" else server.accept()[0])
            return guest.result()

    outcome = converse(lambda *command: trial.spin(mode, *command))
    assert outcome.behaviour == converse(trial.native).behaviour == (0, b"FROM THE GUEST", [])
    assert outcome.visits(PEER) > 0


@pytest.mark.parametrize("owner", [PEER, HOME])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.sampled
def test_descriptors_of_mixed_owners(trial, scenario, owner):
    agree_in_library(trial, ON_DEMAND, *MIXED, scenario, owner=owner)


def test_waiting_does_not_move_the_process(trial):
    outcome = agree_in_library(trial, ON_DEMAND, *MIXED, "waiting_in_vain")
    calls = {move["cause"].split()[0] for move in outcome.events("migrate") if move["to"] == PEER}
    assert "accept4" in calls and calls <= {"bind", "listen", "getsockname", "accept4"}
    assert outcome.visits(PEER) < 10


@pytest.mark.parametrize("owner", [PEER, HOME])
@pytest.mark.parametrize(
    "scenario",
    ["interrupted_read", "restarted_read", "interrupted_write", "interrupted_open", "interrupted_waits"],
)
def test_a_signal_interrupts_a_blocked_call(trial, mode, scenario, owner):
    agree_in_library(trial, mode, build("resources"), scenario, owner=owner)


SCRIPTS = {
    "ls": "touch -h -d @86400 link poem; chmod 640 poem; ls -l; stat -f -c %T .",
    "cp": "touch -d @9 poem; cp -p poem a; cp -a a $OLDPWD/b; mv $OLDPWD/b c; stat -c '%n %a %s %Y' a c",
    "links": "ln poem hard; ln -s hard soft; truncate -s 5 soft; mv -n soft link; cat poem; stat -c %h hard",
    "find": "mkdir -p a/b; touch a/b/c; find . -type f | sort; rm -r a; find $0 -printf '%P %y\\n' | sort",
    "tar": "mkdir out; tar cf $OLDPWD/t poem link; tar xf $OLDPWD/t -C out; cat out/link; tar c out | wc -c",
    "redirection": "echo a >f; echo b >>f; exec 3<f; read x <&3; cat <&3; echo $x >f; cat /dev/fd/3",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_everyday_commands_in_a_peers_directory(trial, name):
    agree_in_library(trial, ON_DEMAND, "bash", "-ec", f"cd $0; {SCRIPTS[name]}")


@pytest.mark.parametrize(
    "command", ["chmod 600 poem", "touch poem", "ln -s poem new", "ln poem new", "mkfifo new"]
)
def test_changing_a_peers_files_needs_leave(trial, command):
    library = pin_library(trial)
    before = (library / "poem").stat()
    outcome = trial.spin(ON_DEMAND, "sh", "-c", f"cd $0 && {command}", library)
    assert outcome.status == 1 and outcome.reports("write: true")
    assert (library / "poem").stat().st_ctime_ns == before.st_ctime_ns and not (library / "new").exists()


def secret_library(trial, owner=PEER):
    trial.secrets["verse"] = {"owner": owner}
    return pin_library(trial, owner, secret="verse")


def test_a_passed_descriptor_keeps_its_labels(trial):
    library = secret_library(trial)
    assert b"Tyger" in trial.native(*MIXED, "read_passed_secret", library).stdout
    outcome = trial.spin(ON_DEMAND, *MIXED, "read_passed_secret", library)
    assert outcome.stdout == b"EACCES\n" and outcome.reports("write", "verse")


@pytest.mark.parametrize("owner", [PEER, HOME])
def test_a_secret_is_not_read_into_shared_memory(trial, owner):
    command = [build("leaks"), "read_into_shared_mapping", trial.secret("token", owner, SECRET)]
    assert SECRET in trial.native(*command).stdout
    outcome = trial.spin(ON_DEMAND, *command)
    assert (outcome.status, outcome.stdout) == (13, b"") and outcome.reports("shared memory", "token")


def test_a_name_at_home_from_a_peers_directory_among_threads(trial):
    trial.secret("token", HOME, SECRET)
    agree_in_library(trial, ON_DEMAND, *MIXED, "working_directory_among_threads")


def with_stranger(trial, scenario, library, play):
    """Runs a scenario natively and under Spin, and plays the other end of its Unix socket."""
    with socket.socket(socket.AF_UNIX) as server, ThreadPoolExecutor() as pool:
        server.bind(str(trial.directory / "stranger"))
        server.listen()
        server.settimeout(TIMEOUT)
        for run in [trial.native, lambda *command: trial.spin(ON_DEMAND, *command)]:
            guest = pool.submit(run, *MIXED, scenario, library, server.getsockname())
            with server.accept()[0] as connection:
                play(connection)
            yield guest.result()


def test_a_descriptor_passed_outside_spin_gives_nothing(trial):
    def read_it(connection):
        with os.fdopen(socket.recv_fds(connection, 1, 1)[1][0], "rb") as file:
            connection.send(b"got " + file.read(5))

    native, outcome = with_stranger(trial, "pass_to_a_stranger", secret_library(trial), read_it)
    assert (native.stdout, outcome.stdout) == (b"b'got Tyger'\n", b"b'got '\n")


def test_a_secret_opened_outside_spin_cannot_be_passed_in(trial):
    library = secret_library(trial, HOME)

    def send_it(connection):
        with (library / "poem").open() as file:
            socket.send_fds(connection, [b"x"], [file.fileno()])

    native, outcome = with_stranger(trial, "read_from_a_stranger", library, send_it)
    assert (native.stdout, outcome.stdout) == (b"b'Tyger'\n", b"EBADF\n")
    assert outcome.reports("outside Spin", "verse")


def test_a_secret_cannot_be_inherited(trial):
    secret = trial.secret("token", HOME, SECRET)
    script = '"$0" --policy "$1" -- cat <"$2"'
    assert trial.native("sh", "-c", script, SPIN, trial.policy(), trial.file("public", POEM)).stdout == POEM
    outcome = trial.native("sh", "-c", script, SPIN, trial.policy(), secret)
    assert (outcome.status, outcome.stdout) == (125, b"") and outcome.reports("descriptor 0", "token")


@pytest.mark.parametrize("way", ["hard link", "linked directory", "renamed directory"])
def test_a_secret_at_home_has_no_other_name(trial, way):
    secret, other = trial.secret("token", HOME, SECRET), trial.directory / "other"
    if way == "hard link":
        os.link(secret, other)
        script = f"head {other}"
    elif way == "linked directory":
        trial.rules[0]["path"] = secret.parent / "*"
        secret.parent.rename(other)
        secret.parent.symlink_to(other)
        script = f"head {other / secret.name}"
    else:
        script = f"mv {secret.parent} {other} && head {other / secret.name}"
    outcome = trial.spin(ON_DEMAND, "sh", "-c", script)
    assert outcome.status != 0 and not outcome.stdout and outcome.reports("token")
    assert trial.native("sh", "-c", script).stdout == SECRET


@pytest.mark.parametrize("role", ["connect", "listen"])
def test_what_a_secret_socket_receives_is_labelled(trial, mode, role):
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        port = server.getsockname()[1]
        server.settimeout(TIMEOUT)
        if role == "listen":
            server.close()
        trial.secrets["talk"] = {"owner": PEER}
        trial.rule(**{role: f"127.0.0.1:{port}"}, owner=PEER, secret="talk")
        guest = pool.submit(trial.spin, mode, build("resources"), role, port)
        shout_back(dial(port, guest) if role == "listen" else server.accept()[0])
        outcome = guest.result()
    assert (outcome.status, outcome.stdout) == (13, b"") and outcome.reports("write", "talk")


@pytest.mark.parametrize(
    ("scenario", "rule", "arrives"),
    [
        ("send_secret", {"accepts": "token"}, True),
        ("send_secret", {}, False),
        ("send_secret", None, False),
        ("send_secret_as_address", {"accepts": "token"}, False),
    ],
)
def test_a_secret_is_sent_only_as_data_that_a_rule_accepts(trial, mode, scenario, rule, arrives):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(TIMEOUT)
        command = [build("resources"), scenario, server.getsockname()[1], trial.secret("token", PEER, SECRET)]
        if rule is not None:
            trial.rule(connect=f"udp://127.0.0.1:{command[2]}", owner=PEER, **rule)
        assert trial.native(*command).status == 0
        sent = server.recv(99)
        outcome = trial.spin(mode, *command)
        server.sendto(b"nothing", server.getsockname())
        assert server.recv(99) == (sent if arrives else b"nothing")
    assert outcome.status == (0 if arrives else 13) and outcome.reports("token") != arrives


def test_a_datagram_does_not_get_round_a_rule(trial):
    library = pin_library(trial)
    pin_sockets(trial, library)
    assert trial.native(*MIXED, "stray_datagrams", library).stdout == b"1 1\n"
    outcome = trial.spin(ON_DEMAND, *MIXED, "stray_datagrams", library)
    assert outcome.stdout == b"EACCES EACCES\n"
    assert outcome.reports("no rule gives it") and outcome.reports("a socket of its own")


CREATOR = """
import os, sys
pinned, spool = sys.argv[1:]
def make(name):
    os.write(os.open(f"{spool}/{name}", os.O_CREAT | os.O_WRONLY), name.encode())
fd = os.open(pinned, os.O_RDONLY)
os.getuid()
make("at-home")
os.read(fd, 1)
make("abroad")
os.system(f"cat {spool}/at-home {spool}/abroad")
"""


def test_a_creator_owns_what_it_opens(lab, deploy):
    spool, pinned = "/run/spool", lab.customer.private / "pinned"
    lab.customer.file(pinned).write_bytes(POEM)
    for host in lab.hosts:
        host.file(spool).mkdir()
    rules = f"""resources:
      - {{ path: {pinned}, owner: customer, access: migrate }}
      - {{ path: {spool}/*, owner: creator, write: true }}
    """
    result = lab.cdn.run(*deploy(policy(lab, rules)).spin(), MIXED[0], "-ISc", CREATOR, pinned, spool)
    assert result.stdout == "at-homeabroad"
    assert [[path.name for path in host.file(spool).iterdir()] for host in lab.hosts] == [
        ["at-home"],
        ["abroad"],
    ]


NGINX = """
user www-data; worker_processes 2; daemon off; pid /run/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on;
    server {{
        listen {home}:80; listen {peer}:80; root {root};
        location /where {{ return 200 $server_addr; }}
        location /private {{ proxy_pass http://127.0.0.1:81/where; }}
    }}
}}
"""
BACKEND = """
daemon off; pid /run/nginx.pid; error_log stderr; events {}
http { access_log off; server { listen 127.0.0.1:81; return 200 "the customer's own"; } }
"""


def test_nginx_listens_at_home_and_at_a_peer(lab, deploy):
    home, peer, page = lab.cdn.address, lab.customer.address, "0123456789" * 500_000
    (lab.directory / "page").write_text(page)
    (lab.directory / "nginx.conf").write_text(NGINX.format(home=home, peer=peer, root=lab.directory))
    (lab.directory / "backend.conf").write_text(BACKEND)
    rules = f"""resources:
      - {{ listen: "{peer}:80", owner: customer, access: migrate }}
      - {{ connect: "127.0.0.1:81", owner: customer, access: migrate }}
    """
    deployment = deploy(policy(lab, rules))
    backend = lab.customer.spawn("nginx", "-c", lab.directory / "backend.conf")
    nginx = lab.cdn.spawn(*deployment.spin(), "nginx", "-c", lab.directory / "nginx.conf", name="nginx")

    def get(*urls):
        return lab.customer.run(
            "curl", "-sS", "--noproxy", "*", "-m", TIMEOUT // 2, *urls, check=False
        ).stdout

    backend.wait_until(lambda: get("127.0.0.1:81"), "an answer")
    nginx.wait_until(lambda: get(f"{peer}/where"), "an answer")
    for address in [home, peer]:
        assert get(*[f"{address}/where"] * 20) == address * 20
        assert get("--parallel", "--parallel-immediate", *[f"{address}/where"] * 20) == address * 20
        assert get(f"{address}/page") == page
        assert get(f"{address}/private") == "the customer's own"
    with deployment.trace.recording() as moves:
        assert get(f"{home}/where") == home
    assert not [move for move in moves if move.cause.startswith(("epoll", "writev"))]
    assert nginx.stop() == 0
    assert get(f"{peer}/where") == ""
    assert not re.search(r"\[(emerg|alert|crit|error)\]|spin: ", nginx.output())
