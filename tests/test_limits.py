"""What an owner's policy allows to be done with its key, while nginx runs."""

import signal
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from test_outages import SEVERAL, kill, recovers, reload, serves, vault

from lab import Deployment, Key, Lab, Search, Site, policy, tenants, wait_until
from lab.audit import DIRECTORY, audited, entries
from lab.deployment import SPIN
from lab.nginx import CONFIGURATION, PAGE, POLICY, STOCK

RELEASE = "    release: [openssl/sign]\n"


def limited(text, *fields):
    return text.replace(RELEASE, RELEASE + "".join(f"    {field}\n" for field in fields), 1)


def amend(spry, path, old, new):
    """Edits a policy, and has one Spry reload it."""
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    reloads = spry.output().count("reloaded")
    spry.child.send_signal(signal.SIGHUP)
    spry.wait_until(lambda: spry.output().count("reloaded") > reloads, "the reload")


def vault_size(host):
    return sum(path.stat().st_size for path in vault(host))


def test_a_revoked_tenants_handshakes_fail_while_anothers_succeed():
    with Lab("cdn", *tenants.NAMES) as lab:
        name, other, *_ = tenants.NAMES
        cdn = tenants.Tenants(lab, exclusive=False, capture=False)
        (nginx,) = cdn.start()
        search, spry = Search(cdn.keys[name].secret_numbers()), cdn.deployment.sprys[name]
        rules = lab.customer.file(tenants.POLICY).with_name("tenants") / f"{name}.yaml"
        others = lab.hosts[2].twins()
        assert search.in_memory(lab.customer.twins())

        amend(spry, rules, "release:", "revoked: true, release:")
        wait_until(lambda: not lab.customer.twins(), "its twin to go")
        for _ in range(3):
            with pytest.raises(ssl.SSLError):
                cdn.fetch(name)
            assert cdn.fetch(other) == f"Welcome to the {other}.\n"
        assert lab.hosts[2].twins() == others and not search.in_memory(lab.customer.twins())
        assert f"{name} no longer has the bytes" in nginx.output()


@pytest.mark.parametrize("how", ["reload", "restart"])
def test_revoking_one_key_wipes_it_and_leaves_its_owners_other(lab, deploy, how):
    key, other = Key(lab.customer, "RSA-2048"), Key(lab.customer, "P-256", "other.key")
    (lab.directory / "other.crt").write_text(other.certificate)
    second = f"ssl_certificate {lab.directory}/other.crt; ssl_certificate_key {other.path};"
    configuration = CONFIGURATION.replace("root html;", f"root html; {second}")
    deployment = deploy(
        limited(POLICY, "revoked: false").replace(
            "secrets:", "secrets:\n  other: { owner: customer, visits: process, release: openssl/sign }"
        )
        + f"  - {{ path: {other.path}, owner: customer, secret: other, format: private-key }}\n"
    )
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK, configuration).ready()
    site.certificate.write_text(site.certificate.read_text() + other.certificate)

    def working():
        schemes = {"RSA": "rsa_pss_rsae_sha256", "EC": "ecdsa_secp256r1_sha256"}
        return {kind for kind, scheme in schemes.items() if PAGE in site.s_client("-sigalgs", scheme).stdout}

    def change(old, new):
        if how == "reload":
            return amend(deployment.sprys["customer"], deployment.policy, old, new)
        kill(deployment.sprys["customer"])
        deployment.policy.write_text(deployment.policy.read_text().replace(old, new))
        deployment.serve(lab.customer)
        deployment.sprys["customer"].wait_for_output("connected to cdn")

    assert working() == {"RSA", "EC"}
    before = vault_size(lab.customer)
    change("revoked: false", "revoked: true")
    wait_until(lambda: vault_size(lab.customer) < before / 2, "the vault to lose the RSA key")
    assert working() == working() == {"EC"}
    twins = lab.customer.twins()
    assert Search(other.secret_numbers()).in_memory(twins) and not Search(key.secret_numbers()).in_memory(
        twins
    )
    assert "tls-key has been revoked" in lab.cdn.run(*deployment.spin(), "cat", key.path, check=False).stderr

    # What is wiped stays so, until nginx reads the file again.
    change("revoked: true", "revoked: false")
    assert working() == {"EC"}
    site.certificate.write_text(key.certificate)
    reload(site)
    site.certificate.write_text(key.certificate + other.certificate)
    assert working() == {"RSA", "EC"}


def test_a_rate_fails_only_the_handshakes_over_it_and_keeps_the_twin(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(limited(POLICY, "rate: 5/h"))
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    twins = lab.customer.twins()
    assert [serves(site) for _ in range(12)] == [True] * 5 + [False] * 7
    assert (
        lab.customer.twins() == twins and "tls-key is at its `rate` of 5 in any 1h" in site.process.output()
    )
    assert "does not cover it" not in site.process.output()
    amend(deployment.sprys["customer"], deployment.policy, "5/h", "7/h")
    assert [serves(site) for _ in range(4)] == [True] * 2 + [False] * 2


def test_a_signature_longer_than_max_output_is_withheld(lab, deploy):
    key, deployment = Key(lab.customer, "RSA-2048"), deploy(limited(POLICY, "max_output: 255"))
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    assert not serves(site) and "its output has 256 bytes" in site.process.output()
    amend(deployment.sprys["customer"], deployment.policy, "max_output: 255", "max_output: 256")
    assert serves(site)


def test_a_key_is_wiped_when_it_expires(lab, deploy):
    key, deployment = Key(lab.customer, "RSA-2048"), deploy(limited(POLICY, "expires: 2999-01-01"))
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    assert serves(site)
    before, end = vault_size(lab.customer), datetime.now(UTC) + timedelta(seconds=2)
    amend(deployment.sprys["customer"], deployment.policy, "2999-01-01", f"{end:%FT%T.%fZ}")
    assert serves(site) or datetime.now(UTC) > end
    wait_until(lambda: not lab.customer.twins() and vault_size(lab.customer) < before / 4, "the key to go")
    assert datetime.now(UTC) > end and not serves(site)
    assert "tls-key expired at" in lab.cdn.run(*deployment.spin(), "cat", key.path, check=False).stderr
    assert "no process can use tls-key: it expired" in lab.cdn.run(SPIN, "check", deployment.policy).stdout


def test_a_secret_that_expires_during_a_visit_ends_it(lab, deploy):
    secret = lab.customer.private / "secret"
    lab.customer.file(secret).write_text("a secret")
    rules = "secrets: { s: { owner: customer, visits: process, branches: public, expires: 2999-01-01 } }\n"
    deployment = deploy(policy(lab, f"{rules}resources: [{{ path: {secret}, owner: customer, secret: s }}]"))
    script = (
        f"import zlib; s = open('{secret}', 'rb').read(); print('read', flush=True)\nwhile 1: zlib.adler32(s)"
    )
    program = lab.cdn.spawn(*deployment.spin(trace=False), "/usr/bin/python3", "-Sc", script)
    program.wait_for_output("read")
    end = datetime.now(UTC) + timedelta(seconds=2)
    amend(deployment.sprys["customer"], deployment.policy, "2999-01-01", f"{end:%FT%T.%fZ}")
    assert program.wait() == 125 and datetime.now(UTC) > end
    assert "customer no longer has the bytes" in program.output()


def test_one_of_homes_hosts_can_be_struck_from_a_keys_peers():
    with Lab("cdn", "customer", "edge") as lab:
        customer = f"{{ address: '{lab.customer.address}:7401', key: '$customer' }}"
        hosts = SEVERAL.format(cdn="[{ key: '$cdn' }, { key: '$edge' }]", customer=customer)
        key, deployment = Key(lab.customer, "P-256"), Deployment(lab, limited(hosts, "peers: cdn"))
        deployment.domains["edge"] = "cdn"
        deployment.serve(lab.customer, lab.cdn, lab.hosts[2])
        kept, struck = [Site(lab, edge, key, deployment.spin()).ready() for edge in (lab.cdn, lab.hosts[2])]
        assert serves(kept) and serves(struck)
        only = f"peers: '{deployment.public_keys['cdn']}'"
        amend(deployment.sprys["customer"], deployment.policy, "peers: cdn", only)
        recovers(kept)
        assert not serves(struck)
        refused = lab.hosts[2].run(*deployment.spin(), "cat", key.path, check=False)
        assert "does not list this host of cdn" in refused.stderr


def test_a_reload_turns_the_log_on_for_a_twin_that_is_already_there(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(audited(POLICY, "off"))
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    assert serves(site) and not lab.customer.file(DIRECTORY).exists()
    amend(deployment.sprys["customer"], deployment.policy, "audit: off", "audit: on")
    assert serves(site) and len(entries(lab.customer, "release")) == 1
