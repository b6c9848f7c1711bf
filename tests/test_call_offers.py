"""An owner's own functions, and keys in its PKCS#11 token."""

import json
import os
import struct

import pytest
from guest import build
from libraries import USERS
from owned import Owned
from peer import HostileHome
from test_call_libraries import MESSAGE, SCHEMES, pkeyutl, verify

from lab import Deployment, Key, Search
from lab.audit import entries

FUNCTION = 9
SOFTHSM = "/usr/lib/softhsm/libsofthsm2.so"
PYTHON = ["/usr/bin/python3", "-I", "-c"]
SIGN_DETACHED = {
    "library": "libsodium.so.23",
    "symbol": "crypto_sign_detached",
    "arguments": [{"out": 64}, {"out": 8}, {"in": "arg3"}, "u64", {"secret": 64}],
    "returns": "i32",
    "fails": -1,
}
SODIUM = """import ctypes, sys
sodium, signature = ctypes.CDLL("libsodium.so.23"), ctypes.create_string_buffer(64)
key = open(sys.argv[1], "rb").read()
status = sodium.crypto_sign_detached(signature, None, b"a message", ctypes.c_uint64(9), key)
sys.exit(status or print(signature.raw.hex()))"""
QUOTE = """import ctypes, sys
prices, total, table = ctypes.CDLL(sys.argv[1]), ctypes.c_ulong(), open(sys.argv[2], "rb").read()
for item in (b"pears", b"plums"):
    print(prices.quote(table, ctypes.c_size_t(len(table)), item, 3, ctypes.byref(total)), total.value)"""
TABLE = b"apples 3071829\npears 4590213\n"


def offering(lab, *offers):
    (summary := lab.directory / "offers.yaml").write_text(
        json.dumps({"version": 1, "why": "A test.", "offers": offers})
    )
    return Owned(lab, summary)


def prices(lab):
    library = lab.directory / "libprices.so"
    library.write_bytes(build("keys/prices", libraries=("-shared", "-fPIC")).read_bytes())
    offer = {"library": str(library), "returns": "i32", "fails": -2}
    return library, offering(
        lab,
        offer | {"symbol": "quote", "arguments": [{"secret": "arg1"}, "u64", "string", "u32", {"out": 8}]},
        *(offer | {"symbol": it, "arguments": [{"secret": len(TABLE)}]} for it in ("careless", "crash")),
    )


def test_libsodium_signs_at_the_owner(lab):
    owned, key = offering(lab, SIGN_DETACHED), Key(lab.customer, "Ed25519")
    seed = key.secret_numbers()["priv"]
    verify(owned, key, "eddsa", owned.run(*PYTHON, SODIUM, owned.give(seed + key.public_bytes())))
    assert [(it.function, it.bytes) for it in entries(lab.customer, "release")] == [
        ("crypto_sign_detached", "72")
    ]
    owned.assert_hidden({"seed": seed})


def test_a_library_quotes_from_a_table_that_stays_at_the_owner(lab):
    library, owned = prices(lab)
    command = [*PYTHON, QUOTE, library, owned.give(TABLE)]
    assert owned.run(*command).split()[:3] == owned.native(*command).split()[:3] == ["0", "13770639", "-1"]
    owned.assert_hidden({"table": TABLE})


def test_a_library_that_the_owner_lacks_is_named(lab):
    owned = offering(lab, SIGN_DETACHED | {"library": "/no/libsodium.so"})
    assert "/no/libsodium.so" in owned.refusal(*PYTHON, SODIUM, owned.give(os.urandom(64)))


def test_a_hostile_home_gets_only_what_is_declared(lab):
    _, owned = prices(lab)
    path, key = owned.give(TABLE), Key(lab.customer, "P-256", "../customer.key")
    text = owned.policy.replace('{"s": ', '{"key": {"owner": "customer", "release": "sign"}, "s": ')
    rule = {"path": "/run/customer.key", "owner": "customer", "secret": "key", "format": "private-key"}
    deployment = Deployment(lab, text.replace("resources: [", f"resources: [{json.dumps(rule)}, "))
    deployment.serve(lab.customer)
    with HostileHome(deployment) as home:
        (stand_in,), _ = home.open(path)[1].stand_in.keys, home.open(b"/run/customer.key")
        request = {"path": bytes(path), "fingerprint": stand_in.fingerprint, "scheme": FUNCTION}

        def call(function, *arguments, after=b"\n"):
            context = [struct.pack("Q", it) if isinstance(it, int) else it for it in arguments]
            return home.ask(
                perform=request | {"function": function, "context": context, "spelling": {"after": after}}
            )

        assert call("quote", b"", len(TABLE), b"pears", 1, b"").data == struct.pack("QQ", 0, 4590213)
        assert call("careless", b"").data == bytes(8)
        for refused in [
            call("quote", b"", 9, b"apples", 1, b""),
            call("quote", b"", 1 << 20, b"apples", 1, b""),
            call("quote", b"", len(TABLE), b"pears", 1, b"", after=b" "),
            call("quote", b"", len(TABLE)),
            call("system", b"id"),
            home.ask(perform=request | {"scheme": 6, "parameters": {"hash": 672}}),
            call("crash", b""),
        ]:
            assert refused.result < 0 and refused.refusal and not refused.data
        assert call("careless", b"").data == bytes(8)
    # The owner's function shares no process with another secret.
    holders = [
        [pid for pid in lab.customer.executors() if Search(it).in_memory([pid])]
        for it in ({"table": TABLE}, key.secret_numbers())
    ]
    assert [len(it) for it in holders] == [1, 1] and holders[0] != holders[1]
    assert not Search({"table": TABLE}).in_bytes(bytes(home.received))


class Token(Owned):
    """A SoftHSM token at the customer's, which Spry's user may use."""

    def __init__(self, lab):
        super().__init__(lab, ["sign", "decrypt"], format="private-key", token=SOFTHSM)
        self.pin, self.store = os.urandom(8).hex(), "/run/tokens"
        self.settings = {
            "SOFTHSM2_CONF": str(self.share("softhsm.conf", f"directories.tokendir = {self.store}\n"))
        }
        lab.customer.run("mkdir", self.store)
        self.manage("--init-token", "--free", "--label", "my site", "--so-pin", "123456")
        self.deployment = Deployment(lab, self.policy)
        self.deployment.serve(capture=True, env=self.settings)

    def manage(self, *options):
        self.lab.customer.run("softhsm2-util", *options, "--pin", self.pin, env=self.settings)
        self.lab.customer.run("chmod", "-R", "a+rwX", self.store)

    def add(self, kind):
        """Gives the key, and the file that names it."""
        key = Key(self.lab.customer, kind, f"../{kind}")
        self.manage("--import", key.path, "--token", "my site", "--label", kind, "--id", kind.encode().hex())
        return key, self.give(f"pkcs11:token=my%20site;object={kind}?pin-value={self.pin}\r\n", kind)


@pytest.mark.parametrize(
    "user", ["Node", *(pytest.param(it, marks=pytest.mark.long) for it in ["Python", "GnuTLS", "Go"])]
)
def test_a_program_that_knows_no_token_signs_with_one(lab, user):
    token = Token(lab)
    keys = {kind: token.add(kind) for kind in set(SCHEMES.values())}
    for scheme, kind in SCHEMES.items():
        key, path = keys[kind]
        verify(token, key, scheme, token.run(*USERS[user](), "sign", path, scheme))
    numbers = {
        f"{kind} {name}": it for kind, (key, _) in keys.items() for name, it in key.secret_numbers().items()
    }
    search = Search({"PIN": token.pin.encode(), **numbers})
    assert search.in_files([key.file]) and search.in_files([lab.customer.file(path)])
    assert not search.in_files(lab.cdn.own_files()) and not search.in_memory(lab.cdn.pids())


def test_a_token_decrypts_by_oaep_and_by_nothing_else(lab):
    token = Token(lab)
    key, path = token.add("RSA-2048")
    sealed = token.share("sealed", pkeyutl(key, "-encrypt", options=["rsa_padding_mode:oaep"]))
    command = ["openssl", "pkeyutl", "-decrypt", "-in", sealed, "-inkey", path]
    assert token.run(*command, "-pkeyopt", "rsa_padding_mode:oaep") == MESSAGE.decode()
    assert "could decrypt" in token.refusal(
        "openssl", "rsautl", "-sign", "-raw", "-in", sealed, "-inkey", path
    )


def test_a_file_that_names_no_key_of_the_token_is_refused(lab):
    token = Token(lab)
    token.add("P-256")
    for uri, cause in [
        ("pkcs11:object=P-256?pin-value=wrong", "rejected its PIN"),
        (f"pkcs11:object=other?pin-value={token.pin}", "just one token and one key"),
        ("-----BEGIN", "no PKCS#11 URI"),
    ]:
        said = token.refusal("cat", token.give(uri))
        assert cause in said and token.pin not in said
