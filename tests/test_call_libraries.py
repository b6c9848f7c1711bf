"""Private keys by calls, in each library and in real programs that are built on it."""

import base64
import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from guest import PEER, SOURCES, Trial, build
from libraries import DEBIAN_13, USERS, debian_13
from owned import Owned

from lab import Key

MESSAGE = b"a message"
SCHEMES = {"pkcs1": "RSA-2048", "pss": "RSA-2048", "ecdsa": "P-256", "eddsa": "Ed25519"}
QUICK = ["Python", "Node", "GnuTLS", "Go"]
OAEP = ["rsa_padding_mode:oaep", "rsa_oaep_md:sha256", f"rsa_oaep_label:{b'label'.hex()}"]


serves = pytest.mark.serves


def each_user(*left_out, shows=None):
    """`shows` is the operation that the test shows to work."""

    def case(user):
        library = next((it for it in ("GnuTLS", "Go") if it in user), "OpenSSL 3")
        program = {"Python": "Python and its `cryptography`", "Node": "Node"}.get(user)
        marks = [serves(library, shows, program, only_on_13="13" in user)] * bool(shows)
        return pytest.param(user, marks=marks + [pytest.mark.long] * (user not in QUICK))

    return pytest.mark.parametrize("user", [case(user) for user in USERS if user not in left_out])


def pkeyutl(key, *arguments, options=(), stdin=MESSAGE):
    command = [
        "openssl",
        "pkeyutl",
        "-inkey",
        key.file,
        *arguments,
        *(it for option in options for it in ("-pkeyopt", option)),
    ]
    return subprocess.run(command, input=stdin, capture_output=True, check=True, timeout=60).stdout


def verify(owned, key, scheme, signature):
    files = [
        "-in",
        owned.share("message", MESSAGE),
        "-sigfile",
        owned.share("signature", bytes.fromhex(signature)),
    ]
    digest = [] if scheme == "eddsa" else ["-digest", "sha256"]
    pkeyutl(key, "-verify", "-rawin", *files, *digest, options=["rsa_padding_mode:pss"] * (scheme == "pss"))


def keys(lab, release="sign"):
    return Owned(lab, release, format="private-key")


@each_user(shows="sign")
def test_a_library_signs(lab, user):
    owned = keys(lab)
    for scheme, kind in [*SCHEMES.items(), ("ecdsa", "P-521")]:
        key = Key(lab.customer, kind, scheme + kind)
        verify(owned, key, scheme, owned.run(*USERS[user](), "sign", key.path, scheme))
    assert set(owned.calls()) == {"sign"}
    owned.assert_hidden(key.secret_numbers())


@each_user("GnuTLS", shows="decrypt")  # Debian 12's has no OAEP.
def test_a_library_decrypts_by_oaep(lab, user):
    owned, key = keys(lab, "decrypt"), Key(lab.customer, "RSA-2048")
    command, ciphertext = (
        [*USERS[user](), "decrypt", key.path, "oaep"],
        pkeyutl(key, "-encrypt", options=OAEP),
    )
    assert bytes.fromhex(owned.run(*command, ciphertext.hex())) == MESSAGE
    assert "is not RSA-OAEP" in owned.refusal(*command, pkeyutl(key, "-encrypt").hex())
    assert "lacks `sign`" in owned.refusal(*USERS[user](), "sign", key.path, "pss")
    owned.assert_hidden(key.secret_numbers())


@each_user("Node")  # It refuses that itself.
def test_a_library_is_refused_the_old_padding_by_name(lab, user):
    owned, key = keys(lab, ["sign", "decrypt"]), Key(lab.customer, "RSA-2048")
    command = [*USERS[user](), "decrypt", key.path, "pkcs1", pkeyutl(key, "-encrypt").hex()]
    assert bytes.fromhex(owned.native(*command)) == MESSAGE
    assert "PKCS #1 v1.5" in owned.refusal(*command) and owned.calls() == []


@each_user()
def test_a_library_that_is_refused_fails_and_goes_on(lab, user):
    owned = keys(lab, "decrypt")
    for scheme in ("ecdsa", "eddsa"):
        key = Key(lab.customer, SCHEMES[scheme], scheme)
        said = owned.refusal(*USERS[user](), "sign", key.path, scheme)
        assert "lacks `sign`" in said and len(said.splitlines()) == 1


@each_user()
def test_a_keys_text_keeps_the_tripwire_once_a_library_has_loaded_it(lab, user):
    owned, key = keys(lab), Key(lab.customer, "P-256")
    command = [*USERS[user](), "keep", key.path, "ecdsa"]
    assert bytes.fromhex(owned.native(*command)) == key.file.read_bytes()
    assert "stand-in for the key" in owned.refusal(*command) and "sign" in owned.calls()


def assert_signs_and_keeps_no_copy(owned, user, operation, path, scheme, copy):
    assert owned.run(*USERS[user](), "sign", path, scheme)
    command = [*USERS[user](), operation, path, scheme]
    assert bytes.fromhex(owned.native(*command)) == copy
    assert "stand-in for the key" in owned.refusal(*command) and "sign" in owned.calls()


def unwrapped(text):
    return base64.b64decode(b"".join(text.splitlines()[1:-1]))


@each_user()
@pytest.mark.sampled
def test_a_keys_der_keeps_the_tripwire_once_a_library_has_loaded_it(lab, user):
    owned = keys(lab)
    for scheme in ("pkcs1", "ecdsa", "eddsa"):
        key = Key(lab.customer, SCHEMES[scheme], scheme)
        der = unwrapped(key.file.read_bytes())
        assert_signs_and_keeps_no_copy(owned, user, "keep", owned.give(der, f"{scheme}.der"), scheme, der)
        if user in ("Python", "Go"):
            assert_signs_and_keeps_no_copy(owned, user, "unwrap", key.path, scheme, der)


def in_opensshs_format(lab, kind, *options):
    path = lab.customer.private / "-".join([kind, *options])
    lab.customer.run("ssh-keygen", "-q", "-N", "", "-t", kind, *options, "-f", path)
    return path


@pytest.mark.parametrize(("kind", "scheme"), [("ed25519", "eddsa"), ("ecdsa", "ecdsa")])
def test_a_file_that_the_program_parses_itself_keeps_the_tripwire(lab, kind, scheme):
    """Python reads OpenSSH's format, and gives OpenSSL only the secret number."""
    owned, path = keys(lab), in_opensshs_format(lab, kind)
    text = lab.customer.file(path).read_bytes()
    assert_signs_and_keeps_no_copy(owned, "Python", "keep", path, scheme, text)
    assert_signs_and_keeps_no_copy(owned, "Python", "unwrap", path, scheme, unwrapped(text))


PYTHONS = pytest.mark.parametrize(
    "user", ["Python", pytest.param("Debian 13's Python", marks=pytest.mark.long)]
)
PUBLIC_KEY = """import sys
from cryptography.hazmat.primitives import serialization as s
key = s.load_ssh_private_key(open(sys.argv[1], "rb").read(), None)
print(key.public_key().public_bytes(s.Encoding.OpenSSH, s.PublicFormat.OpenSSH).decode())"""


def converted(lab, path):
    """The owner rewrites a key in PEM, which `openssl` reads."""
    lab.customer.run("ssh-keygen", "-p", "-N", "", "-m", "PEM", "-f", path)
    return SimpleNamespace(file=lab.customer.file(path))


@PYTHONS
def test_python_derives_the_real_point_from_an_ecdsa_key_in_opensshs_format(lab, user):
    owned, python = keys(lab), USERS[user]()
    for bits in ("256", "521"):
        path = in_opensshs_format(lab, "ecdsa", "-b", bits)
        public = owned.native("ssh-keygen", "-y", "-f", path)
        assert owned.run(*python[:-1], "-c", PUBLIC_KEY, path).split() == public.split()[:2]
        signature = owned.run(*python, "sign", path, "ecdsa")
        verify(owned, converted(lab, path), "ecdsa", signature)


@PYTHONS
def test_an_rsa_key_in_opensshs_format_gets_one_message_whose_remedy_works(lab, user):
    owned, path = keys(lab), in_opensshs_format(lab, "rsa", "-b", "2048")
    command = [*USERS[user](), "sign", path, "pkcs1"]
    (said,) = owned.refusal(*command).splitlines()
    assert "ssh-keygen -p -N '' -m PEM" in said
    verify(owned, converted(lab, path), "pkcs1", owned.run(*command))


@pytest.mark.parametrize("options", [[], ["rsa_oaep_md:sha512", "rsa_mgf1_md:sha1"], ["rsa_oaep_md:sha384"]])
def test_openssl_decrypts_with_any_hashes(lab, options):
    owned, key, options = keys(lab, "decrypt"), Key(lab.customer, "RSA-2048"), [OAEP[0], *options]
    sealed = owned.share("sealed", pkeyutl(key, "-encrypt", options=options))
    command = ["openssl", "pkeyutl", "-decrypt", "-in", sealed, "-inkey", key.path]
    assert owned.run(*command, *(it for option in options for it in ("-pkeyopt", option))) == MESSAGE.decode()


def test_openssl_is_known_under_any_file_name(lab):
    owned, key = keys(lab), Key(lab.customer, "P-256")
    copy = shutil.copy("/usr/lib/x86_64-linux-gnu/libcrypto.so.3", lab.directory / "libvendored-1a2b.so")
    command = ["env", f"LD_PRELOAD={copy}", *USERS["Python"](), "sign", key.path, "ecdsa"]
    verify(owned, key, "ecdsa", owned.run(*command))
    assert any("libvendored" in event.get("function", "") for event in owned.deployment.trace.events())


FIPS = """openssl_conf = start
.include {checked}
[start]
providers = providers
alg_section = algorithms
[providers]
fips = fips_sect
base = base
[base]
activate = 1
[algorithms]
default_properties = fips=yes
"""


@pytest.mark.long
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_provider_with_code_of_its_own_signs_rightly_or_not_at_all(lab, scheme):
    owned, key = keys(lab), Key(lab.customer, SCHEMES[scheme])
    modules, checked = DEBIAN_13 / "usr/lib/x86_64-linux-gnu/ossl-modules", lab.directory / "fipsmodule.cnf"
    openssl = debian_13(DEBIAN_13 / "usr/bin/openssl")
    lab.cdn.run(*openssl, "fipsinstall", "-module", modules / "fips.so", "-out", checked)
    settings = owned.share("openssl.cnf", FIPS.format(checked=checked))
    signature, message = lab.directory / "made", owned.share("message", MESSAGE)
    command = ["env", f"OPENSSL_CONF={settings}", f"OPENSSL_MODULES={modules}", *openssl, "pkeyutl", "-sign"]
    command += ["-rawin", "-in", message, "-inkey", key.path, "-out", signature]
    command += ["-pkeyopt", "rsa_padding_mode:pss"] * (scheme == "pss")
    owned.native(*command)
    verify(owned, key, scheme, signature.read_bytes().hex())
    signature.write_bytes(b"")
    outcome = owned.attempt(*command)
    if outcome.returncode == 0:
        verify(owned, key, scheme, signature.read_bytes().hex())
    else:
        assert signature.read_bytes() == b"" and "stand-in for the key" in outcome.stderr


@pytest.mark.parametrize("user", ["Go", pytest.param("Debian's Go", marks=pytest.mark.long)])
def test_goroutines_sign_while_the_collector_runs_and_write_out_no_key(lab, user):
    owned = keys(lab)
    for scheme in ("ecdsa", "eddsa", "pkcs1"):
        key = Key(lab.customer, SCHEMES[scheme], scheme)
        verify(owned, key, scheme, owned.run(*USERS[user](), "busy", key.path, scheme))
        outcome = owned.attempt(*USERS[user](), "export", key.path, scheme)
        assert outcome.stdout == "" and "stand-in for the key" in outcome.stderr


@pytest.mark.long
def test_java_gets_one_message_and_no_result(lab):
    owned, key = keys(lab), Key(lab.customer, "RSA-2048")
    lab.cdn.run("javac", "-d", lab.directory, SOURCES / "keys/User.java")
    command = ["java", "-cp", lab.directory, "User", key.path]
    verify(owned, key, "pkcs1", owned.native(*command))
    (said,) = owned.refusal(*command).splitlines()
    assert "calls do not serve Java" in said and "visits: process" in said


def caddy(owned, certificate, key):
    files = {"load_files": [{"certificate": str(certificate), "key": str(key)}]}
    routes = [{"handle": [{"handler": "static_response", "body": "hello"}]}]
    site = {"listen": ["127.0.0.1:993"], "protocols": ["h1"], "automatic_https": {"disable": True}}
    apps = {
        "tls": {"disable_ocsp_stapling": True, "certificates": files},
        "http": {"servers": {"s": site | {"tls_connection_policies": [{}], "routes": routes}}},
    }
    settings = json.dumps({"admin": {"disabled": True, "config": {"persist": False}}, "apps": apps})
    return ["env", "HOME=/run/cdn", "caddy", "run", "--config", owned.share("caddy.json", settings)]


def dovecot(owned, certificate, key):
    version = owned.native("dovecot", "--version")
    changed = f"""dovecot_config_version = 2.4.0
        dovecot_storage_version = 2.4.0
        ssl_server_cert_file = {certificate}
        ssl_server_key_file = {key}
        passdb static {{
        }}"""
    if version.startswith("2.3."):
        changed = f"ssl_cert = <{certificate}\nssl_key = <{key}\npassdb {{\ndriver = static\n}}"
    settings = f"""{changed}
        base_dir = /run/cdn/run
        state_dir = /run/cdn/state
        log_path = /dev/stderr
        protocols = imap
        listen = 127.0.0.1
    """
    return ["dovecot", "-F", "-c", owned.share("dovecot.conf", settings)]


NODE = """const [cert, key] = process.argv.slice(1).map((path) => require("fs").readFileSync(path));
require("https").createServer({ key, cert }).listen(993, "127.0.0.1")"""
SERVERS = {
    "Node": lambda _, certificate, key: ["node", "-e", NODE, certificate, key],
    "gnutls-serv": lambda _, certificate, key: [
        "gnutls-serv",
        "-q",
        "-a",
        "-p",
        993,
        "--x509certfile",
        certificate,
        "--x509keyfile",
        key,
    ],
    "Caddy": caddy,
    "Dovecot": dovecot,
}


@pytest.mark.parametrize(
    "kind", ["P-256", *(pytest.param(it, marks=pytest.mark.long) for it in ["RSA-2048", "Ed25519"])]
)
@serves("OpenSSL 3", "sign", "Dovecot")
@serves("GnuTLS", "sign", "`gnutls-serv`")
@serves("Go", "sign", "Caddy")
@pytest.mark.parametrize("name", SERVERS)
def test_a_server_is_keyless(lab, name, kind):
    owned, key = keys(lab), Key(lab.customer, kind)
    certificate = owned.share("certificate", key.certificate)
    server = owned.spawn(993, *SERVERS[name](owned, certificate, key.path))
    for version in ("-tls1_2", "-tls1_3"):
        client = [
            "openssl",
            "s_client",
            version,
            "-verify_return_error",
            "-CAfile",
            certificate,
            "-servername=localhost",
            "127.0.0.1:993",
        ]
        assert "Verification: OK" in lab.cdn.run(*client).stdout
    assert "spin: " not in server.output() and len(owned.calls()) >= 2
    owned.assert_hidden(key.secret_numbers())


SECRET_NUMBER = """import sys
from cryptography.hazmat.primitives import serialization as s
key = s.load_ssh_private_key(open(sys.argv[1], "rb").read(), None)
if hasattr(key, "private_numbers"):
    number = getattr(it := key.private_numbers(), "p", None) or it.private_value
    print(number.to_bytes((number.bit_length() + 7) // 8).hex())
else:
    print(key.private_bytes(s.Encoding.Raw, s.PrivateFormat.Raw, s.NoEncryption()).hex())"""


class OpenSSH:
    TYPES = ("rsa", "ecdsa", "ed25519")

    def __init__(self, lab, release):
        self.owned, self.release = keys(lab), release
        self.paths = {kind: lab.customer.private / kind for kind in self.TYPES}
        for kind, path in self.paths.items():
            lab.customer.run("ssh-keygen", "-q", "-N", "", "-t", kind, "-f", path)
            lab.customer.run("rm", f"{path}.pub")
        self.public = {
            kind: self.owned.native("ssh-keygen", "-y", "-f", path) for kind, path in self.paths.items()
        }
        self.own = lab.directory / "own"
        lab.cdn.run("ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", self.own)
        lines = [*self.public.values(), self.own.with_suffix(".pub").read_text()]
        self.known = self.owned.share("known", "".join(f"127.0.0.1 {line}" for line in lines))
        self.authorised = self.owned.share("authorised", "".join(lines))
        lab.cdn.run("mkdir", "/run/sshd")

    def program(self, name):
        return debian_13(DEBIAN_13 / "usr/bin" / name) if self.release == 13 else [name]

    def server(self, *keys):
        options = [
            "ListenAddress=127.0.0.1",
            "PidFile=none",
            "StrictModes=no",
            f"AuthorizedKeysFile={self.authorised}",
        ]
        return [
            "/usr/sbin/sshd",
            "-Def/dev/null",
            *(f"-h{it}" for it in keys),
            *(f"-o{it}" for it in options),
        ]

    def login(self, key, *options):
        options = ["BatchMode=yes", "IdentitiesOnly=yes", f"UserKnownHostsFile={self.known}", *options]
        return [
            *self.program("ssh"),
            "-Fnone",
            *(f"-o{it}" for it in options),
            "-i",
            key,
            "127.0.0.1",
            "echo",
            "hello",
        ]

    def assert_hidden(self):
        for path in self.paths.values():
            number = self.owned.native("/usr/bin/python3", "-Ic", SECRET_NUMBER, path)
            self.owned.assert_hidden({"secret number": bytes.fromhex(number)})


RELEASES = pytest.mark.parametrize("release", [12, pytest.param(13, marks=pytest.mark.long)])


@RELEASES
@serves("OpenSSH", "sign", "`sshd`")
def test_sshd_has_its_three_stock_keys(lab, release):
    ssh = OpenSSH(lab, release)
    sshd, *options = ssh.server(*ssh.paths.values())
    for part in ["session", "auth"] * (release == 13):
        words = " ".join(map(str, debian_13(DEBIAN_13 / f"usr/lib/openssh/sshd-{part}")))
        (script := ssh.owned.share(part, f'#!/bin/sh\nexec {words} "$@"\n')).chmod(0o755)
        options.append(f"-oSshd{part}Path={script}")
    program = debian_13(DEBIAN_13 / "usr/sbin/sshd") if release == 13 else [sshd]
    server = ssh.owned.spawn(22, *program, *options)
    for algorithm in ("rsa-sha2-512", "ecdsa-sha2-nistp256", "ssh-ed25519"):
        assert lab.cdn.run(*ssh.login(ssh.own, f"HostKeyAlgorithms={algorithm}")).stdout == "hello\n"
    assert "spin: " not in server.output()
    ssh.assert_hidden()


@RELEASES
@serves("OpenSSH", "sign", "`ssh`")
def test_ssh_logs_in(lab, release):
    ssh = OpenSSH(lab, release)
    lab.cdn.spawn(*ssh.server(ssh.own)).wait_for_output("listening")
    for path in ssh.paths.values():
        assert ssh.owned.run(*ssh.login(path)) == "hello\n" and ssh.owned.calls() == ["sign"]
    ssh.assert_hidden()


@RELEASES
@serves("OpenSSH", "sign", "`ssh-keygen`")
def test_ssh_keygen_signs_messages_and_certificates(lab, release):
    ssh = OpenSSH(lab, release)
    owned, keygen = ssh.owned, ssh.program("ssh-keygen")
    for kind, path in ssh.paths.items():
        signature = owned.share(
            "signature", owned.run(*keygen, "-Y", "sign", "-n", "git", "-f", path, stdin="a")
        )
        signers = owned.share("signers", f"me {ssh.public[kind]}")
        owned.native(
            "ssh-keygen", "-Y", "verify", "-n", "git", "-I", "me", "-f", signers, "-s", signature, stdin="a"
        )
        owned.run(*keygen, "-s", path, "-I", kind, ssh.own.with_suffix(".pub"))
        # It checks a certificate's signature as it reads it.
        authority = owned.native("ssh-keygen", "-l", "-f", path).split()[1]
        assert authority in owned.native("ssh-keygen", "-L", "-f", f"{ssh.own}-cert.pub")
    ssh.assert_hidden()


@RELEASES
def test_ssh_keygen_exports_the_public_key_and_rewrites_no_private_one(lab, release):
    ssh = OpenSSH(lab, release)
    owned, keygen = ssh.owned, ssh.program("ssh-keygen")
    for kind, path in ssh.paths.items():
        for options in ["-y", "-e", *["-e -m PKCS8"] * (kind != "ed25519")]:
            command = [*keygen, *options.split(), "-f", path]
            assert owned.run(*command) == owned.native(*command)
        text = lab.customer.file(path).read_bytes()
        for options in (["-p", "-N", "a passphrase"], ["-p", "-N", "", "-m", "PEM"], ["-c", "-C", "new"]):
            outcome = owned.attempt(*keygen, *options, "-f", path)
            (said,) = (line for line in outcome.stderr.splitlines() if line.startswith("spin: "))
            assert outcome.returncode != 0 and "change the key on its owner's host" in said
            assert "PRIVATE" not in outcome.stdout and lab.customer.file(path).read_bytes() == text


def test_an_agent_is_not_given_a_stand_in(lab):
    ssh = OpenSSH(lab, 12)
    lab.cdn.spawn("ssh-agent", "-D", "-a", "/run/cdn/agent").wait_for_output("Agent pid")
    for path in ssh.paths.values():
        assert "stand-in for the key" in ssh.owned.refusal(
            "ssh-add", path, env={"SSH_AUTH_SOCK": "/run/cdn/agent"}
        )


@pytest.mark.long
def test_a_summary_finds_a_stripped_function_in_both_releases(tmp_path):
    trial, password = Trial(tmp_path), b"open sesame"
    command = ["openssl", "genpkey", "-algorithm", "ED25519", "-aes256", "-pass", "stdin"]
    key = trial.file("private/key", trial.native(*command, stdin=password).stdout)
    passwords = trial.secret("key", PEER, password, release=["sign", "openssl/encrypted-key"])
    trial.rule(path=key, owner=PEER, secret="key", format="private-key", password=passwords)
    options = [
        "pkeyutl",
        "-sign",
        "-rawin",
        "-in",
        trial.file("message", MESSAGE),
        "-inkey",
        key,
        "-passin",
        f"file:{passwords}",
    ]
    assert len(trial.spin("on-demand", "openssl", *options).stdout) == 64
    outcome = trial.spin("on-demand", *debian_13(DEBIAN_13 / "usr/bin/openssl"), *options)
    assert len(outcome.stdout) == 64


def test_the_tripwire_does_not_pass_to_a_texts_length_in_utf_8(lab):
    owned, key = keys(lab, "sign"), Key(lab.customer, "P-256")
    for way in ("byte", "word", "vector"):
        assert owned.run(build("top_bits"), way, key.path) == "\0" * 4
    assert "copy of the stand-in" in owned.attempt(build("top_bits"), "control", key.path).stderr
