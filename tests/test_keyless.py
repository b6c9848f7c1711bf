"""Debian's nginx serves HTTPS on the CDN's host, with a key that exists only on the customer's."""

import pytest

from lab import Deployment, Key, Search, Site, wait_until
from lab.deployment import CAPTURE
from lab.hosts import memory
from lab.nginx import PAGE, POLICY, get

KINDS = ["RSA-2048", "RSA-4096", "P-256", "P-384", "Ed25519"]
FAMILIES = ["RSA-2048", "P-256", "Ed25519"]
VERSIONS = ["1.2", "1.3"]
ONE_TRIP = [("cdn", "customer"), ("customer", "cdn")]


@pytest.fixture
def deployment(deploy):
    return deploy(POLICY, capture=True)


@pytest.fixture
def serve(lab, deployment):
    """Starts nginx under Spin on the CDN."""

    def serve(key, *options, **settings):
        assert not lab.cdn.file(key.path).exists()
        return Site(lab, lab.cdn, key, deployment.spin(*options), settings)

    return serve


def route(moves):
    return [(move.source, move.destination) for move in moves]


def s_client(site, version, *options):
    """Fetches the page, and returns OpenSSL's account of the connection."""
    client = site.s_client(f"-tls{version.replace('.', '_')}", *options)
    assert PAGE in client.stdout, client.stderr
    assert "Verify return code: 0 (ok)" in client.stdout
    return client.stdout


def assert_cdn_is_clean(lab, search):
    """Its files include every message that its Spry received, decrypted."""
    assert lab.cdn.file(CAPTURE) in lab.cdn.own_files()
    assert not search.in_memory(lab.cdn.pids())
    assert not search.in_files(lab.cdn.own_files() + lab.shared_files())


def assert_only_the_customer_has(lab, key):
    search = Search(key.secret_numbers())
    assert search.in_memory(lab.customer.twins())
    assert search.in_files(lab.customer.own_files())
    assert Search({"public key": key.public_bytes()}).in_files([lab.cdn.file(CAPTURE)])
    assert_cdn_is_clean(lab, search)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_clients_verify_the_site_and_the_key_stays_with_the_customer(lab, serve, kind):
    key = Key(lab.customer, kind)
    site = serve(key).ready()
    for version in VERSIONS:
        curl = site.curl(f"--tlsv{version}", "--tls-max", version)
        assert (curl.stdout, curl.stderr) == (PAGE, "")
        assert f"Protocol  : TLSv{version}" in s_client(site, version)
    assert_only_the_customer_has(lab, key)


def test_it_works_when_always_tracked(lab, serve):
    key = Key(lab.customer, "P-256")
    assert serve(key, "--track", "always").ready().curl().stdout == PAGE
    assert_only_the_customer_has(lab, key)


LAYOUTS = {
    "traditional": lambda key: key.pem("-traditional"),
    "crlf": lambda key: key.pem().replace("\n", "\r\n"),
    "comments": lambda key: "# Renewed in spring.\nBag Attributes\n    friendlyName: site\n" + key.pem(),
    "certificate-first": lambda key: key.certificate + key.pem(),
    "certificate-last": lambda key: key.pem() + key.certificate,
}


@pytest.mark.parametrize("kind", ["RSA-2048", "P-256"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled
def test_key_file_layouts(lab, serve, layout, kind):
    key = Key(lab.customer, kind)
    key.file.write_text(LAYOUTS[layout](key))
    settings = {"ssl_certificate": key.path} if "certificate" in layout else {}
    assert serve(key, **settings).ready().curl().stdout == PAGE
    assert_only_the_customer_has(lab, key)


@pytest.mark.parametrize(
    ("kind", "content", "named"),
    [
        ("P-256", lambda key: key.pem("-aes128", "-passout", "pass:hunter2"), "encrypted"),
        ("RSA-2048", lambda key: key.pem()[:900], "truncated"),
        ("P-256", lambda key: key.secret_numbers()["priv"].hex(), "no PEM private key"),
        ("SM2", Key.pem, "SM2"),
    ],
    ids=["encrypted", "truncated", "not-pem", "sm2"],
)
def test_an_unfit_key_file_is_refused_by_name(lab, serve, kind, content, named):
    key = Key(lab.customer, kind)
    search = Search(key.secret_numbers())
    key.file.write_text(content(key))
    key.certificate = Key(lab.customer, "P-256", "other.key").certificate  # nginx rejects SM2's own.
    nginx = serve(key).process
    assert nginx.wait() != 0
    assert any(str(key.path) in line and named in line for line in nginx.output().splitlines())
    assert named == "encrypted" or search.in_files([key.file])
    assert_cdn_is_clean(lab, search)


def test_static_rsa_fails_its_own_handshake_and_nginx_goes_on(lab, serve):
    key = Key(lab.customer, "RSA-2048")
    static_rsa = ["-tls1_2", "-cipher", "AES128-GCM-SHA256"]
    native = Site(lab, lab.customer, key).ready()
    assert PAGE in native.s_client(*static_rsa).stdout

    site = serve(key).ready()
    for _ in range(2):
        client = site.s_client(*static_rsa)
        assert client.returncode != 0 and PAGE not in client.stdout
        assert site.curl().stdout == PAGE
    assert_only_the_customer_has(lab, key)


@pytest.mark.parametrize("kind", FAMILIES)
def test_only_a_full_handshake_moves_and_it_makes_one_trip(lab, deployment, serve, kind):
    site = serve(Key(lab.customer, kind)).ready()
    session = lab.directory / "session"
    for version in VERSIONS:
        s_client(site, version)
        with deployment.trace.recording() as moves:
            assert "\nNew, " in s_client(site, version, "-sess_out", session)
        assert route(moves) == ONE_TRIP
        assert not any(move.first for move in moves)

        with deployment.trace.recording() as moves:
            assert "\nReused, " in s_client(site, version, "-sess_in", session)
        assert moves == []

    with site.connect() as kept_alive, deployment.trace.recording() as moves:
        assert [get(kept_alive) for _ in range(5)] == [PAGE] * 5
        assert site.curl(scheme="http").stdout == PAGE
    assert moves == []


@pytest.mark.parametrize("kind", ["RSA-2048", "P-256"])
@pytest.mark.sampled
def test_labels_and_memory_stay_level_over_a_thousand_handshakes(lab, deployment, serve, kind):
    key = Key(lab.customer, kind)
    site = serve(key).ready()
    site.handshakes(100)
    pids = [site.process.pid, *lab.customer.twins(), *(spry.pid for spry in deployment.sprys.values())]
    before = {pid: memory(pid) for pid in pids}
    with deployment.trace.recording() as moves:
        site.handshakes(1000)

    assert route(moves) == ONE_TRIP * 1000
    early, late = (max(move.labelled for move in part) for part in (moves[:200], moves[-200:]))
    assert 0 < late <= early * 1.1
    growth = {pid: memory(pid) - before[pid] for pid in pids}
    assert max(growth.values()) < 1 << 20, growth
    assert_only_the_customer_has(lab, key)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.sampled
def test_without_the_release_the_handshake_is_refused(lab, deploy, kind):
    """With branches secret too, the key would not even load."""
    key = Key(lab.customer, kind)
    deployment = deploy(POLICY.replace("release: [openssl/sign]", "branches: public"), capture=True)
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    search = Search(key.secret_numbers())
    assert search.in_memory(lab.customer.twins())

    for version in VERSIONS:
        curl = site.curl(f"--tlsv{version}", "--tls-max", version)
        assert curl.returncode != 0 and curl.stdout == ""
    assert site.process.output().count('"tls-key" of customer, whose `release:` list') == len(VERSIONS)
    assert site.curl(scheme="http").stdout == PAGE
    assert_cdn_is_clean(lab, search)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_the_twin_goes_when_nginx_does(lab, serve, ending):
    site = serve(Key(lab.customer, "P-256")).ready()
    assert len(lab.customer.twins()) == 1
    getattr(site.process.child, ending)()
    wait_until(lambda: not lab.customer.twins(), "the twin to go")


def complaint(lab, deployment):
    """Spin's one message, when nginx cannot reach its key."""
    nginx = Site(lab, lab.cdn, Key(lab.customer, "P-256"), deployment.spin()).process
    assert nginx.wait() != 0
    (message,) = (line for line in nginx.output().splitlines() if line.startswith("spin: "))
    return message


def test_an_absent_peer_gets_one_message(lab):
    deployment = Deployment(lab, POLICY)
    deployment.serve(lab.cdn)
    message = complaint(lab, deployment)
    assert "customer" in message and lab.customer.address in message


def test_a_wrong_peer_key_gets_one_message(lab):
    deployment = Deployment(lab, POLICY)
    deployment.serve(lab.cdn)
    # The customer changes its key and its own copy of the policy, but the CDN still has the old one.
    old = deployment.public_keys["customer"]
    deployment.policy.write_text(deployment.policy.read_text().replace(old, deployment.new_key(lab.customer)))
    deployment.serve(lab.customer)
    message = complaint(lab, deployment)
    assert "customer" in message and "key" in message


@pytest.mark.parametrize("lacking", ["cdn", "customer"])
def test_a_missing_criu_gets_one_message(lab, lacking):
    deployment = Deployment(lab, POLICY)
    for host in lab.hosts:
        deployment.serve(host, env={"SPRY_CRIU": "/no/such/criu"} if host.name == lacking else {})
    message = complaint(lab, deployment)
    assert "/no/such/criu" in message and "make criu" in message
