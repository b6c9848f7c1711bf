"""Credentials by calls: HMAC, SigV4 and SCRAM in real programs, from files in each format."""

import base64
import hashlib
import hmac
import json
import os
import re

import pytest
from guest import HOME, Trial, build
from libraries import DEBIAN_13, USERS, debian_13
from owned import Owned
from test_call_libraries import MESSAGE, RELEASES, each_user, serves

from lab import Key
from lab.audit import entries
from lab.postgres import Postgres

NO_HMAC = ("GnuTLS", "Debian 13's GnuTLS")
PYTHON = ["/usr/bin/python3", "-I", "-c"]


def chain(secret, *parts):
    """SigV4's keys, and then its signature."""
    keys = [b"AWS4" + secret]
    for part in parts:
        keys.append(hmac.digest(keys[-1], part, "sha256"))
    return keys[1:]


@each_user(*NO_HMAC, shows="hmac")
@pytest.mark.sampled
def test_a_library_makes_an_hmac_under_each_spelling(lab, user):
    owned, key, secrets = Owned(lab, "hmac"), os.urandom(80), {}
    hexadecimal, encoded = key.hex().encode(), base64.b64encode(key)
    for spelling, content, expected, hash in [
        ("whole", hexadecimal + b"\r\n", hexadecimal + b"\r\n", "sha1"),
        ("trimmed", b"\n " + encoded[:30] + b"\n", encoded[:30], "sha256"),
        ("hex", hexadecimal.upper() + b"\n", key, "sha384"),
        ("base64", base64.encodebytes(key), key, "sha512"),
        *[("whole", b"\n" + key, b"\n" + key, "sha224")] * (user != "Node"),
    ]:
        path, secrets[hash] = owned.give(content, hash), content.strip()
        assert (
            owned.run(*USERS[user](), "hmac", path, spelling, hash).strip()
            == hmac.new(expected, MESSAGE, hash).hexdigest()
        )
    owned.assert_hidden(secrets)


@each_user(*NO_HMAC)
def test_no_hmac_is_made_under_a_part_of_the_secret_or_without_a_release(lab, user):
    owned = Owned(lab, "scram")
    command = [*USERS[user](), "hmac", owned.give(os.urandom(32).hex())]
    assert "use the whole secret" in owned.refusal(*command, "part", "sha256") and owned.calls() == []
    assert "lacks `hmac`" in owned.refusal(*command, "whole", "sha256")


def test_a_shell_passes_a_credential_to_openssl_and_to_nothing_else(lab):
    owned, secret = Owned(lab, "hmac", format="env", fields=["KEY", "TOKEN"]), os.urandom(20).hex()
    path = owned.give(f"NAME=shop\nexport KEY='{secret}' # the signing key\nTOKEN={os.urandom(9).hex()}\n")
    for shell in ("sh", "bash"):
        command = [shell, "-c", f'. {path}; echo $NAME | openssl dgst -sha256 -hmac "$KEY"']
        assert owned.run(*command) == owned.native(*command)
        for words in ("echo $KEY", "/bin/echo a$KEY", "printenv KEY"):
            assert "stand-in for the credential" in owned.refusal(shell, "-c", f". {path}; {words}")
    owned.assert_hidden({"secret": secret.encode()})


def test_a_copy_of_a_credential_has_its_own_page_and_the_tripwire(lab):
    owned, secret = Owned(lab, "hmac"), os.urandom(20).hex()
    command = [build("copier"), owned.give(secret)]
    assert owned.native(*command) == "shared shared shared shared\n"
    assert owned.run(*command) == "alone shared alone shared\n"
    assert owned.native(*command, "print") == secret + "\n"
    assert "stand-in for the credential" in owned.refusal(*command, "print")


def test_using_one_field_leaves_the_tripwire_on_another(lab):
    owned = Owned(lab, "hmac", format="json", fields=["key", "token"])
    path = owned.give(
        json.dumps(
            {"id": "shop", "keys": [{"key": 'a"b/' + os.urandom(9).hex()}], "token": os.urandom(9).hex()}
        )
    )
    program = f"import hmac, json; it = json.load(open('{path}')); "
    program += "mac = hmac.new(it['keys'][0]['key'].encode(), b'a', 'sha256')"
    assert owned.run(*PYTHON, show := f"{program}; print(it['id'], mac.hexdigest())") == owned.native(
        *PYTHON, show
    )
    assert "stand-in for the credential" in owned.refusal(*PYTHON, f"{program}; print(it['token'])")


@each_user(*NO_HMAC)
@pytest.mark.sampled
def test_a_credential_that_has_been_a_key_yields_nothing_else(lab, user):
    owned = Owned(lab, ["hmac", "aws/sigv4"])
    command = [*USERS[user](), "reuse", owned.give(os.urandom(20).hex())]
    assert owned.run(*command, "key") == owned.native(*command, "key")
    for way in ("copy", "hash", "day key"):
        assert "stand-in for the credential" in owned.refusal(*command, way), way
    assert "use the whole secret" in owned.refusal(*command, "hashed key")


BESIDE_A_KEY = """import hashlib, hmac, sys
from cryptography.hazmat.primitives import serialization as s
secret, pem = (open(path, "rb").read() for path in sys.argv[1:3])
digest = hashlib.sha256(secret).digest()
key = s.load_pem_private_key(pem, None)
public = key.public_key().public_bytes(s.Encoding.DER, s.PublicFormat.PKCS1)
print(digest if sys.argv[3:] else hmac.digest(secret, public, "sha256"))"""


def test_loading_a_private_key_lifts_only_its_own_tripwire(lab):
    owned, key = Owned(lab, ["hmac", "sign"]), Key(lab.customer, "RSA-2048")
    rule = {"path": str(key.path), "owner": "customer", "secret": "s", "format": "private-key"}
    owned.policy = owned.policy.replace("resources: [", f"resources: [{json.dumps(rule)}, ")
    command = [*PYTHON, BESIDE_A_KEY, owned.give(os.urandom(20).hex()), key.path]
    assert owned.run(*command) == owned.native(*command)
    assert "stand-in for the credential" in owned.refusal(*command, "digest")


def test_a_program_that_ignores_a_refusal_fails_with_one_message(lab):
    owned = Owned(lab, "hmac")
    script = f"read -r KEY < {owned.give(os.urandom(9).hex())}; for _ in 1 2; do echo $KEY; done; true"
    (said,) = owned.refusal("sh", "-c", script).splitlines()
    assert "stand-in for the credential" in said


@pytest.mark.parametrize("cut", ["strip()", "rstrip(b'\\n')", "split(b'\\n')[0]", "split(bytes(1))[0]"])
def test_a_binary_key_is_not_taken_for_text(lab, cut):
    owned = Owned(lab, "hmac")
    program = f"import hmac; key = open('{owned.give(bytes(range(32)))}', 'rb').read().{cut}; "
    assert "use the whole secret" in owned.refusal(*PYTHON, program + "hmac.digest(key, b'a', 'sha256')")


def test_a_replaced_credential_is_kept_for_the_program_that_has_read_it(lab):
    owned, values = Owned(lab, "hmac"), [os.urandom(20).hex() for _ in range(2)]
    program = f"""import hmac, sys
keys = []
for _ in sys.stdin:
    keys.append(open("{owned.give(values[0])}", "rb").read())
    print(*(hmac.digest(key, b"a", "sha256").hex() for key in keys), flush=True)"""
    guest, expected = lab.cdn.converse(*owned.deployment.spin(), *PYTHON, program), []
    for value in [*values, values[0]]:
        owned.give(value)
        expected.append(hmac.digest(value.encode(), b"a", "sha256").hex())
        print(file=guest.stdin, flush=True)
        assert guest.stdout.readline().split() == expected


def test_a_missing_field_refuses_the_file(lab):
    owned = Owned(lab, "hmac", format="ini", fields="secret")
    assert "has no field secret" in owned.refusal("cat", owned.give("[a]\nsecert = 12345678\n"))


def test_a_process_that_may_hold_a_secret_has_only_the_fields_labelled(tmp_path):
    trial = Trial(tmp_path)
    path = trial.file("private/settings", b"\xef\xbb\xbf[db]\r\nuser = shop\r\n\r\nPassword: sesame-1234\r\n")
    trial.secrets["own"] = {"owner": HOME}
    trial.rule(path=path, owner=HOME, secret="own", format="ini", fields="password")
    assert trial.spin("on-demand", "head", "-n2", path).stdout.endswith(b"user = shop\r\n")
    outcome = trial.spin("on-demand", "cat", path)
    assert outcome.stdout == b"" and outcome.reports('secret "own"')


@each_user(*NO_HMAC, shows="aws/sigv4")
@pytest.mark.sampled
def test_a_library_signs_for_aws_within_the_owners_limits(lab, user):
    owned, secret = (
        Owned(lab, "aws/sigv4", {"regions": "eu-west-1", "services": ["s3", "sqs"]}),
        base64.b64encode(os.urandom(30)),
    )
    command = [*USERS[user](), "sigv4", owned.give(secret + b"\n")]
    *derived, signature = chain(secret, b"20260101", b"eu-west-1", b"s3", b"aws4_request", MESSAGE)
    assert owned.run(*command, "eu-west-1").strip() == signature.hex() and owned.calls() == ["aws/sigv4"]
    assert "`regions`" in owned.refusal(*command, "us-east-1")
    owned.assert_hidden({"secret": secret}, **dict(zip("abcd", derived, strict=True)))
    assert [it.function for it in entries(lab.customer, "release")] == ["aws/sigv4"]


def test_a_derived_key_is_not_written_out(lab):
    owned = Owned(lab, "aws/sigv4")
    program = f"import hmac; key = b'AWS4' + open('{owned.give('s' * 40)}', 'rb').read(); "
    program += "print(hmac.digest(key, b'20260101', 'sha256').hex())"
    assert "stand-in for the credential" in owned.refusal(*PYTHON, program)


BOTOCORE = """import botocore.auth, botocore.awsrequest, botocore.session
auth = botocore.auth.SigV4Auth(botocore.session.Session(profile="b").get_credentials(), "s3", "us-east-1")
for n in range(3):
    request = botocore.awsrequest.AWSRequest("GET", f"http://127.0.0.1/{n}")
    request.context["timestamp"] = "20260101T000000Z"
    text = auth.string_to_sign(request, auth.canonical_request(request))
    print(auth.credentials.access_key, auth.signature(text, request))
"""


@serves("OpenSSL 3", "aws/sigv4", "botocore")
def test_botocore_signs_with_one_of_several_profiles(lab):
    owned, secrets = (
        Owned(lab, "aws/sigv4", format="ini", fields="aws_secret_access_key"),
        {it: base64.b64encode(os.urandom(30)) for it in "ab"},
    )
    profiles = (
        f"[{name}]\r\naws_access_key_id = ID{name}\r\nAWS_Secret_Access_Key={it.decode()}\r\n\r\n"
        for name, it in secrets.items()
    )
    settings = {
        "AWS_SHARED_CREDENTIALS_FILE": str(owned.give("".join(profiles))),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    assert owned.run(*PYTHON, BOTOCORE, env=settings) == owned.native(*PYTHON, BOTOCORE, env=settings)
    assert owned.calls() == ["aws/sigv4"] * 3
    owned.assert_hidden(secrets, day=chain(secrets["b"], b"20260101")[0])


@RELEASES
@serves("libcurl", "aws/sigv4", "`curl --aws-sigv4`")
def test_curl_signs_for_aws(lab, release):
    owned, secret = Owned(lab, "aws/sigv4", format="env", fields="SECRET"), base64.b64encode(os.urandom(30))
    curl = " ".join(map(str, debian_13(DEBIAN_13 / "usr/bin/curl"))) if release == 13 else "curl"
    path = owned.give(b"ID=AKID\nSECRET=" + secret)
    script = f""". {path}
        {curl} -sv --noproxy '*' -H 'X-Amz-Date: 20260101T000000Z' \\
            --aws-sigv4 aws:amz:eu-west-1:s3 -u "$ID:$SECRET" {lab.cdn.address}:8000 2>&1"""
    lab.cdn.spawn("/usr/bin/python3", "-um", "http.server", "-d", "/run/cdn").wait_for_output("Serving")
    ours, native = (
        re.findall("Authorization: .*Signature=.*", run("sh", "-c", script))
        for run in (owned.run, owned.native)
    )
    assert ours == native != [] and owned.calls() == ["aws/sigv4"]
    owned.assert_hidden({"secret": secret}, day=chain(secret, b"20260101")[0])


@RELEASES
@serves("libpq", "scram", "`psql`")
def test_psql_logs_in_by_scram(lab, release):
    # SASLprep drops the soft hyphen, and the file escapes the colon.
    owned, password = Owned(lab, "scram", format="pgpass"), f"é\u00ad:{os.urandom(12).hex()}"
    server, line = Postgres(lab.customer, password), "*:*:*:postgres:" + password.replace(":", "\\:")
    settings = {
        "PGPASSFILE": str(owned.give(f"# ours\r\nother:5432:*:me:{os.urandom(8).hex()}\r\n{line}\r\n"))
    }
    psql = (
        debian_13(DEBIAN_13 / "usr/lib/postgresql/17/bin/psql")
        if release == 13
        else [server.programs / "psql"]
    )
    login = [*psql, "-wAt", "-h", lab.customer.address, "-U", "postgres", "-c", "select 'hello'"]
    assert owned.run(*login, env=settings) == "hello\n" and owned.calls() == ["scram"]
    assert "stand-in for the credential" in owned.refusal(*login, "plain", env=settings)

    verifier = server.ask("select rolpassword from pg_authid where rolname = 'postgres'").strip()
    _, count, salt, stored, served = re.split("[$:]", verifier)
    salted = hashlib.pbkdf2_hmac(
        "sha256", password.replace("\u00ad", "").encode(), base64.b64decode(salt), int(count)
    )
    client = hmac.digest(salted, b"Client Key", "sha256")
    assert hashlib.sha256(client).digest() == base64.b64decode(stored)
    owned.assert_hidden(
        {"password": password.encode()}, salted=salted, client=client, server=base64.b64decode(served)
    )

    # This server can check the proof, but its own signature is wrong.
    server.ask(f"alter role postgres password '{verifier.replace(served, stored)}'")
    assert "the server has not proved" in owned.refusal(*login, env=settings)


def test_a_program_that_has_libpq_gets_real_hmacs_of_what_looks_like_scram(lab):
    owned, secret = Owned(lab, "hmac"), os.urandom(20).hex()
    messages = [bytes(32), b"\0\0\0\1"]
    program = f"""import ctypes, hmac
ctypes.CDLL("libpq.so.5")
for message in {messages}:
    print(hmac.new(open("{owned.give(secret)}", "rb").read(), message, "sha256").hexdigest())"""
    expected = [hmac.new(secret.encode(), message, "sha256").hexdigest() for message in messages]
    assert owned.run(*PYTHON, program).split() == expected
