"""A twin gets only the arguments and variables that it needs. The control is `TZ`, which always travels."""

import base64
import re
import secrets
import string
from urllib.parse import quote

import pytest
from guest import build
from test_stray_keys import openssl

from lab import Search, policy
from lab.deployment import CAPTURE
from lab.scripts import names

RULES = """
secrets:
  data: { owner: customer, visits: process }
resources:
  - { path: /run/customer/data, owner: customer, secret: data }
  - { path: /run/customer/saved, owner: customer, accepts: data, write: true }
"""
DATA = bytes(range(32))
FILES = ["/run/customer/data", "/run/customer/saved"]
VALUES = {
    name: "".join(map(secrets.choice, [string.ascii_letters] * 32))
    for name in ("TOKEN", "TZ", "password", "salt")
}
ENVIRONMENT = {name: VALUES[name] for name in ("TOKEN", "TZ")}
ARGUMENTS = [*FILES, VALUES["password"], VALUES["salt"]]
SEARCH = Search({name: value.encode() for name, value in VALUES.items()})


@pytest.fixture
def files(lab):
    for path, content in zip(FILES, (DATA, b""), strict=True):
        lab.customer.file(path).write_bytes(content)


@pytest.fixture
def spin(lab, deploy, files):
    return deploy(policy(lab, RULES), capture=True).spin()


def received(lab):
    """Its capture has every checkpoint and delta."""
    return names(SEARCH.in_files([lab.customer.file(CAPTURE)]))


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("print", "{TOKEN}{password}{TOKEN}".format(**VALUES) * 3),
        ("pieces", VALUES["TOKEN"][3:19] + VALUES["password"][3:19]),
        ("cut", VALUES["TOKEN"][3:19] + VALUES["password"][3:19]),
        ("later", "{TOKEN}{password}".format(**VALUES) * 2),
    ],
    ids=["copies", "pieces-in-registers-and-frames", "pieces-on-the-heap", "copies-made-later"],
)
def test_a_program_still_has_what_its_twin_does_not(lab, spin, scenario, expected):
    printed = lab.cdn.run(*spin, build("credentials"), scenario, *ARGUMENTS, env=ENVIRONMENT).stdout
    assert printed == expected
    assert received(lab) == {"TZ"}


@pytest.mark.parametrize("scenario", ["change", "crowd"])
def test_the_rest_of_a_string_stays_whatever_becomes_of_its_start(lab, spin, scenario):
    printed = lab.cdn.run(*spin, build("credentials"), scenario, *ARGUMENTS, env=ENVIRONMENT).stdout
    assert printed == (VALUES["TOKEN"][1:] if scenario == "change" else VALUES["password"])
    ends = Search({name: value[8:].encode() for name, value in VALUES.items()})
    assert names(ends.in_files([lab.customer.file(CAPTURE)])) == {"TZ"}


@pytest.mark.parametrize("scenario", ["mix", "save_salt"])
def test_a_string_that_is_needed_at_the_peer_goes_alone(lab, spin, scenario):
    lab.cdn.run(*spin, build("credentials"), scenario, *ARGUMENTS, env=ENVIRONMENT)
    salt = VALUES["salt"].encode()
    mixed = bytes(a ^ b for a, b in zip(DATA, salt, strict=True))
    assert lab.customer.file(FILES[1]).read_bytes() == (mixed if scenario == "mix" else salt)
    assert received(lab) == {"TZ", "salt"}


@pytest.mark.parametrize("summarised", [True, False], ids=["summarised", "control"])
def test_a_function_that_may_branch_is_sent_the_string_that_it_reads(lab, deploy, files, summarised):
    """A trip home would show its frames."""
    summary = lab.directory / "compare.yaml"
    summary.write_text("version: 1\nwhy: It is a test.\nfunctions: { symbol: compare, branches: true }\n")
    allowance = f"release: [{summary}]" if summarised else "branches: public"
    deployment = deploy(policy(lab, RULES.replace("process", f"process, {allowance}")), capture=True)
    salt = "".join(chr(64 + index) if index % 2 else letter for index, letter in enumerate(VALUES["salt"]))
    command = [*deployment.spin(), build("credentials"), "inside", *ARGUMENTS[:-1], salt]
    same = "".join(letter if ord(letter) % 32 == index else "\0" for index, letter in enumerate(salt))
    assert lab.cdn.run(*command, env=ENVIRONMENT).stdout == same * 2
    assert received(lab) - {"salt"} == {"TZ"}
    assert any(move.cause == "an argument or a variable" for move in deployment.trace.moves()) != summarised


def test_an_argument_that_names_an_opened_file_travels(lab, spin):
    """Its copies would guard pages that the program keeps using."""
    directory, script = lab.cdn.private, 'exec 4<"$1/$3" 3<"$0"'
    lab.cdn.file(directory / VALUES["salt"]).touch()
    lab.cdn.run(*spin, "bash", "-c", script, FILES[0], directory, *ARGUMENTS[2:], env=ENVIRONMENT)
    assert received(lab) == {"TZ", "salt"}


@pytest.mark.parametrize(
    "command",
    [
        ["bash", "-c", 'exec 3<"$0"; echo "$TOKEN $2"'],
        ["perl", "-e", 'open my $file, "<", $ARGV[0] or die; print "$ENV{TOKEN} $ARGV[2]\\n"'],
        ["env", "perl", "-e", 'open my $file, "<", $ARGV[0] or die; print "$ENV{TOKEN} $ARGV[2]\\n"'],
    ],
    ids=["bash", "perl", "after-execve"],
)
def test_an_interpreters_own_copies_stay_at_home(lab, spin, command):
    printed = lab.cdn.run(*spin, *command, *ARGUMENTS, env=ENVIRONMENT).stdout
    assert printed == "{TOKEN} {password}\n".format(**VALUES)
    assert received(lab) == {"TZ"}


def test_so_does_what_bash_has_expanded_in_quotes(lab, spin):
    script = 'header="Bearer $TOKEN" zone="in $TZ"; exec 3<"$0"; echo "$header"'
    assert (
        lab.cdn.run(*spin, "bash", "-c", script, FILES[0], env=ENVIRONMENT).stdout
        == f"Bearer {VALUES['TOKEN']}\n"
    )
    capture = lab.customer.file(CAPTURE).read_bytes()
    assert {name for name, value in ENVIRONMENT.items() if "\1".join(value[-6:]).encode() in capture} == {
        "TZ"
    }


@pytest.mark.parametrize("protection", ["read", "none"])
def test_so_does_a_copy_on_a_page_that_is_closed(lab, spin, protection):
    command = [build("credentials"), "closed", *ARGUMENTS, protection]
    assert lab.cdn.run(*spin, *command, env=ENVIRONMENT).stdout == VALUES["TOKEN"]
    assert received(lab) == {"TZ"}


def test_a_variable_is_a_setting_only_by_its_whole_name(lab, spin):
    variables = {"LD_SDK_KEY": VALUES["TOKEN"], "OPENSSL_PASSWORD": VALUES["password"], "TZ": VALUES["TZ"]}
    lab.cdn.run(*spin, "bash", "-c", 'exec 3<"$0"', FILES[0], env=variables)
    assert received(lab) == {"TZ"}


def test_each_of_many_arguments_that_are_alike_stays(lab, spin):
    arguments = [
        form.format(number) for number in range(1000, 4000) for form in ("https://host/item/{}", "in#{}")
    ]
    script = 'open my $file, "<", $ARGV[0] or die; print "$ARGV[-2] $ARGV[-1]"'
    printed = lab.cdn.run(*spin, "perl", "-e", script, FILES[0], *arguments, env=ENVIRONMENT).stdout
    capture = lab.customer.file(CAPTURE).read_bytes()
    assert printed.split() == arguments[-2:] and received(lab) == {"TZ"}
    assert not re.search(rb"item/\d|in#\d{4}", capture)


def test_a_short_string_stays_too(lab, spin):
    """Eight bytes of what is sought span a name and its value, or two arguments."""
    entries = {"PIN": b"PIN=k7#q2Z", "TZ": b"TZ=w9%v4Y", "arguments": b"-pj3@x\0-ku8!m"}
    variables = dict(entries[name].decode().split("=") for name in ("PIN", "TZ"))
    command = [build("credentials"), "short", *FILES, *entries["arguments"].decode().split("\0")]
    assert lab.cdn.run(*spin, *command, env=variables).stdout == "k7#q2Z-pj3@x"
    assert names(Search(entries).in_files([lab.customer.file(CAPTURE)])) == {"TZ"}


def test_so_do_copies_of_short_values_and_of_short_parts(lab, spin):
    parts = ["k7#q", "w9%v4", "j3~x!", "7" + VALUES["salt"][:7]]
    strings = {"PIN": parts[0], "URL": f"db://bob:{parts[1]}@host/shop", "TZ": "z5^u"}
    command = [build("credentials"), "fields", *FILES, f"-p{parts[2]}", f"abc7{VALUES['salt']}"]
    assert lab.cdn.run(*spin, *command, env=strings).stdout == "".join(parts)
    capture = lab.customer.file(CAPTURE).read_bytes()
    assert [part for part in [*parts, strings["TZ"]] if part.encode() in capture] == [strings["TZ"]]


KEYS = {name: secrets.token_bytes(24) for name in ("KEY", "TZ")}
PINS = {"KEY": "k7#q2", "TZ": "w9%v4"}
# How a variable is set, and what a program makes of its `value`.
SPELLINGS = {
    "from-hex": (lambda name: KEYS[name].hex(), "bytes.fromhex(value)"),
    "from-base64": (lambda name: base64.urlsafe_b64encode(KEYS[name]).decode(), "urlsafe_b64decode(value)"),
    "from-url": (lambda name: f"db://u:{quote(PINS[name])}@h", "unquote(value[7:-2]).encode()"),
    "from-header": (
        lambda name: f"Basic {base64.b64encode(KEYS[name]).decode()}",
        "urlsafe_b64decode(value[6:])",
    ),
    "to-a-number": (lambda name: KEYS[name].hex(), "bytes.fromhex(value)[::-1]"),
    "to-a-form": (lambda name: f"{PINS[name]} /", "quote_plus(value).encode()"),
    "to-a-path": (lambda name: f"{PINS[name]} /", "quote(value).encode()"),
    "to-big-endian": (PINS.get, "value.encode('utf-16-be')"),
    "to-hex": (PINS.get, "value.encode().hex().encode()"),
    "to-url": (PINS.get, "quote(value).encode()"),
    "to-utf-16": (PINS.get, "value.encode('utf-16-le')"),
    "to-utf-32": (PINS.get, "value.encode('utf-32-le')"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_what_a_program_decodes_or_encodes_stays(lab, spin, spelling):
    value_of, expression = SPELLINGS[spelling]
    script = f"""if True:
        import os, sys
        from base64 import urlsafe_b64decode
        from urllib.parse import quote, quote_plus, unquote
        made = [{expression} for value in (os.environ["KEY"], os.environ["TZ"])]
        open(sys.argv[1]).close()
        print(*(it.hex() for it in made))
    """
    variables = {name: value_of(name) for name in KEYS}
    printed = lab.cdn.run(*spin, "/usr/bin/python3", "-IS", "-c", script, FILES[0], env=variables).stdout
    capture = lab.customer.file(CAPTURE).read_bytes()
    assert [bytes.fromhex(it) in capture for it in printed.split()] == [False, True]


PUBLIC_KEY = """-----BEGIN PUBLIC KEY-----
MCowBQYDK2VwAyEAAbCdEfGhIjKlMnOpQrStUvWxYz0123456789aBcDeFg=
-----END PUBLIC KEY-----
"""


@pytest.mark.parametrize("form", ["pem", "one-line", "base64", "json", "argument", "public"])
def test_a_process_that_is_given_a_private_key_does_not_move(lab, spin, form):
    """No search would find the numbers that a library parses from it."""
    pem = openssl("genpkey", "-algorithm", "ed25519").decode()
    forms = {"one-line": pem.replace("\n", r"\n"), "base64": base64.b64encode(pem.encode()).decode()}
    forms["json"] = f'{{"key": "{forms["base64"]}"}}'
    value = (forms | {"public": PUBLIC_KEY}).get(form, pem)
    arguments, variables = ([value], {}) if form == "argument" else ([], {"SITE_KEY": value})
    command = [*spin, "bash", "-c", 'exec 3<"$0"; echo moved', FILES[0], *arguments]
    outcome = lab.cdn.run(*command, env=variables, check=False)
    source = "an argument" if arguments else 'the variable "SITE_KEY"'
    is_key = form != "public"
    assert (outcome.stdout == "", f"a private key from {source}" in outcome.stderr) == (is_key, is_key)
    assert pem.splitlines()[1] not in outcome.stderr


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_copies_in_wide_characters_and_in_base64_stay(lab, spin, user):
    """Python keeps its arguments as `wchar_t`. `TZ` is put in each form too, as the control."""
    script = """if True:
        import base64, os, sys
        headers = [base64.b64encode(f"{sys.argv[4]}:{it}".encode()) for it in (sys.argv[3], os.environ["TZ"])]
        wide = os.environ["TZ"].encode("utf-32-le")
        open(sys.argv[1]).close()
        print(base64.b64decode(headers[0]).decode(), sys.orig_argv[-2])
    """
    command = ["/usr/bin/python3", "-IS", "-c", script, *ARGUMENTS[:3], user]
    printed = lab.cdn.run(*spin, *command, env=ENVIRONMENT).stdout
    assert printed == "{0}:{password} {password}\n".format(user, **VALUES)
    capture = lab.customer.file(CAPTURE)
    assert {it.split(" in ")[0] for it in SEARCH.in_files([capture])} == {"TZ (raw)", "TZ (raw base64)"}
    wide = {name: value[8:16].encode("utf-32-le") for name, value in VALUES.items()}
    assert {name for name, text in wide.items() if text in capture.read_bytes()} == {"TZ"}


def test_a_wide_copy_stays_whatever_its_alphabet(lab, spin):
    """No eight characters in a row are ASCII."""
    values = {"password": "pässwört-größe-пароль", "TZ": "zeitzöne-größe-время"}
    script = 'import os, sys; wide = os.environ["TZ"].encode("utf-32-le"); open(sys.argv[1]).close()'
    command = ["/usr/bin/python3", "-IS", "-Xutf8", "-c", script, FILES[0], values["password"]]
    lab.cdn.run(*spin, *command, env={"TZ": values["TZ"]})
    capture = lab.customer.file(CAPTURE).read_bytes()
    wide = {name: value[4:12].encode("utf-32-le") for name, value in values.items()}
    assert {name for name, text in wide.items() if text in capture} == {"TZ"}
