"""`spin explain`, the tutorial, and the warnings that help to write a policy."""

import base64
import hashlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from guest import HOME, PEER, SPIN, Trial, build

TUTORIAL = Path(__file__).parent.parent / "docs/tutorial.md"
KEY = hashlib.sha256(b"a throwaway key").digest()


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path, timeout=300)


def encodings():
    return build("encodings", libraries=("-lcrypto",))


def study(trial, *command, message="refused write"):
    """Runs a command that is refused or stopped, and returns its trace's path."""
    trace = trial.directory / "trace.jsonl"
    outcome = trial.native(SPIN, "--policy", trial.policy(), "--study", "--trace", trace, "--", *command)
    assert outcome.reports(message), outcome.stderr
    return trace


def test_the_tutorial_goes_from_refusal_to_working(tmp_path):
    environment = {**os.environ, "PATH": f"{SPIN.parent}:{os.environ['PATH']}"}
    steps = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", TUTORIAL.read_text(), re.DOTALL)
    assert len(steps) == 12
    for commands, shown in steps:
        shell = ["bash", "-eo", "pipefail", "-c", f"exec 2>&1\n{commands}"]
        done = subprocess.run(
            shell, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout
        lines = iter(done.stdout.splitlines())
        for expected in shown.splitlines():
            pattern = ".*".join(map(re.escape, expected.split("...")))
            assert any(re.fullmatch(pattern, line) for line in lines), f"{expected}\nis not in\n{done.stdout}"


def test_a_label_from_the_environment_is_traced_to_its_variable(tmp_path):
    trial = Trial(tmp_path, wrapper=["env", f"TOKEN={KEY.hex()}"])
    trial.secrets["token"] = {"owner": HOME, "env": "TOKEN"}
    explanation = trial.native(SPIN, "explain", study(trial, "printenv", "TOKEN")).stdout
    assert b"token: execve of $TOKEN at cdn" in explanation and KEY.hex().encode() not in explanation


def test_a_mac_in_several_calls_is_released_at_its_end(trial):
    script = (
        "import hmac, sys; print(hmac.new(open(sys.argv[1], 'rb').read(), b'alice', 'sha256').hexdigest())"
    )
    command = ["/usr/bin/python3", "-c", script, trial.secret("key", PEER, KEY)]
    suggestion = trial.native(SPIN, "explain", "--yaml", study(trial, *command)).stdout
    assert b'symbol: "HMAC_Final"' in suggestion
    trial.secrets["key"]["release"] = str(trial.file("mac.yaml", suggestion))
    assert trial.spin("on-demand", *command).behaviour == trial.native(*command).behaviour


@pytest.mark.parametrize("function", ["copy", "hex", "base64", "substitute", "encipher", "smear"])
def test_a_copy_or_an_encoding_gets_no_suggestion(trial, function):
    trace = study(trial, encodings(), function, trial.secret("key", PEER, KEY))
    text = trial.native(SPIN, "explain", trace).stdout.decode()
    assert re.search(rf"^  {function} \(.*wrote what may be a copy", text, re.MULTILINE), text
    assert 'No release to suggest for "key"' in text
    alone = trial.native(SPIN, "explain", "--yaml", trace)
    assert (alone.status, alone.stdout) == (125, b"")


def test_a_derived_key_gets_no_suggestion(trial):
    trace = study(trial, encodings(), "derive", trial.secret("key", PEER, KEY))
    assert trial.native(SPIN, "explain", "--yaml", trace).reports("no release to suggest", "may be a key")


@pytest.mark.parametrize("owner", [PEER, HOME])
def test_the_outermost_function_is_suggested_and_its_release_works_under_study(trial, owner):
    command = [encodings(), "mac", trial.secret("key", owner, KEY)]
    trace = study(trial, *command)
    suggestion = trial.native(SPIN, "explain", "--yaml", trace).stdout
    assert b"UNREVIEWED" in suggestion
    assert b'symbol: "mac"' in suggestion
    trial.secrets["key"]["release"] = str(trial.file("mac.yaml", suggestion))
    released = trial.native(SPIN, "--policy", trial.policy(), "--study", "--trace", trace, "--", *command)
    assert released.behaviour == trial.native(*command).behaviour


@pytest.mark.parametrize("owner", [PEER, HOME])
@pytest.mark.parametrize(
    ("scenario", "maker", "passage"),
    [
        ("result", "length_of", "returned it"),
        ("output", "parse", "wrote it at arg0 + 8"),
        ("argument", "mark_first", "passed it to mark as arg0"),
        ("branch_in_place", "greet", "used it itself"),
        ("store_in_place", "mark_in_place", "used it itself"),
    ],
)
@pytest.mark.sampled
def test_a_stop_is_traced_to_its_maker_and_the_draft_lets_it_go_on(trial, owner, scenario, maker, passage):
    command = [build("lengths"), scenario, trial.secret("key", owner, KEY, branches="secret")]
    trace = study(trial, *command, message="stopped")
    text = trial.native(SPIN, "explain", trace).stdout.decode()
    assert re.search(rf"^  {maker} \(.* from key, and {re.escape(passage)}", text, re.MULTILINE), text
    draft = trial.native(SPIN, "explain", "--yaml", trace).stdout
    if scenario == "store_in_place":
        assert not draft and "`addresses: public`" in text
        return
    trial.secrets["key"]["release"] = str(trial.file("draft.yaml", draft))
    assert trial.spin("on-demand", *command).behaviour == trial.native(*command).behaviour


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (
            "{ symbol: padded, public: { at: arg0, size: 8 } }",
            ["for padded", "`public`", "arg0 was labelled"],
        ),
        ("{ symbol: length_of, when: 'u8[0]', public: u32(return) }", ["`when`", "not mapped"]),
        ("{ symbol: length_of, public_input: { at: 8, size: 1 } }", ["`public_input`", "not mapped"]),
    ],
)
def test_an_expression_that_had_no_value_says_so(trial, entry, words):
    trial.file("mine.yaml", f"version: 1\nwhy: A length.\nfunctions: {entry}".encode())
    path = trial.secret("key", PEER, KEY, branches="secret", release="./mine.yaml")
    assert trial.spin("on-demand", build("lengths"), "result", path).reports(
        "./mine.yaml", "no value", *words
    )


def test_what_is_studied_does_not_depend_on_the_secret(trial):
    path = trial.secret("key", PEER, KEY)

    def notes(key):
        path.write_bytes(key)
        events = map(json.loads, study(trial, encodings(), "mac", path).read_text().splitlines())
        varying = dict.fromkeys(["time", "pid", "process"])
        return [event | varying for event in events if event["event"] in ("read", "call", "offence")]

    first = notes(KEY)
    assert first == notes(hashlib.sha256(KEY).digest())
    assert first != notes(KEY[:8])


def test_only_a_trial_can_be_studied(trial):
    for options in [[], ["--spry", trial.directory / "spry.sock"]]:
        outcome = trial.native(SPIN, *options, "--study", "--trace", "trace", "--", "true")
        assert outcome.status == 125
        assert b"--study" in outcome.stderr
    outcome = trial.spin("on-demand", encodings(), "mac", trial.secret("key", PEER, KEY))
    ordinary = {"start", "run", "labels", "stack", "migrate", "refuse", "exit", "use"}
    assert {event["event"] for event in outcome.trace} == ordinary
    assert trial.native(SPIN, "explain", "--yaml", trial.directory / "trace.jsonl").reports("--study")


def test_an_ordinary_trace_names_the_function_of_each_move(trial):
    trial.spin("on-demand", encodings(), "hex", trial.secret("key", PEER, KEY))
    text = trial.native(SPIN, "explain", trial.directory / "trace.jsonl").stdout.decode()
    assert re.search(rf"from {PEER} to {HOME}, for exit_group .*\n +in _exit \(libc", text), text


def test_a_damaged_trace_gets_a_clear_message(trial):
    move = (
        json.dumps({"event": "migrate", "from": "a", "to": "b", "cause": "read", "bytes": 5}).encode() + b"\n"
    )

    def explain(content):
        return trial.native(SPIN, "explain", trial.file("trace", content))

    whole = explain(2 * move + b'{"event":"newer"}\n{"event":"exit"}\n').stdout
    assert whole.startswith(b"Moves\n  2 from a to b, for read (10 bytes)\n")
    for content in [2 * move, 2 * move + move[:20]]:
        assert explain(content).stdout.startswith(b"This trace is cut short")
        assert explain(content).stdout.endswith(whole)
    assert explain(b"").reports("trace is empty")
    assert explain(b'{"event":"start","version":2}\n').reports("version 2, not 1")
    assert explain(b'{"event":"' + bytes(1 << 16).replace(b"\0", b"x")).reports("trace:1: not an event")
    assert explain(move + b'{"event":"migrate"}\n' + move).reports("trace:2: not an event")
    mistaken = explain(base64.b64encode(KEY))
    assert mistaken.status == 125
    assert mistaken.reports("trace:1: not an event")
    assert base64.b64encode(KEY)[:8] not in mistaken.stderr
    assert trial.native(SPIN, "explain", "absent").reports("cannot read the trace absent")


def generate(trial, name, *options):
    path = trial.directory / name
    assert trial.native("openssl", "genpkey", *options, "-out", path).status == 0
    return path


def test_an_unlabelled_key_is_warned_of_once_if_the_process_can_move(trial):
    keys = [
        generate(trial, f"{algorithm}.{form}", "-algorithm", algorithm, "-outform", form, *options)
        for algorithm, *options in [["rsa"], ["ed25519"], ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"]]
        for form in ["pem", "der"]
    ]
    public = trial.file("public.pem", trial.native("openssl", "pkey", "-pubout", "-in", keys[0]).stdout)
    keys.append(trial.file("both.pem", public.read_bytes() + keys[0].read_bytes()))
    mention = trial.file("code.py", b'BEGIN = "-----BEGIN PRIVATE KEY-----"\n' * 3)
    command = ["cksum", public, mention, *keys, *keys]
    assert not trial.spin("on-demand", *command).reports("private key")
    trial.secret("other", PEER, KEY)
    warned = re.findall(
        r"warning: (\S+) looks like a private key", trial.spin("on-demand", *command).stderr.decode()
    )
    assert warned == [str(key) for key in keys]


@pytest.mark.parametrize("source", ["file", "pipe"])
def test_a_process_that_has_read_an_unlabelled_key_does_not_move(trial, source):
    key = generate(trial, "key.pem", "-algorithm", "ed25519")
    peers = trial.file("peer/file", b"text\n")
    trial.rule(path=peers, owner=PEER)
    assert trial.spin("on-demand", "cksum", peers).visits(PEER)
    first = key if source == "file" else "-"
    outcome = trial.spin("on-demand", "cksum", first, peers, stdin=key.read_bytes())
    assert outcome.status == 125 and not outcome.visits(PEER)
    name = json.dumps(str(key)) if source == "file" else "FILE"
    assert outcome.reports(
        "stopped", f"{{ path: {name}, owner: {HOME}, secret: own-key, format: private-key }}"
    )

    trial.rule(path=key, owner=HOME, expose_private_keys=True)
    outcome = trial.spin("on-demand", "cksum", key, peers)
    assert outcome.status == 0 and outcome.visits(PEER)


def test_a_labelled_key_is_not_warned_of(trial):
    key = generate(trial, "key.pem", "-algorithm", "ed25519")
    trial.secret("other", PEER, KEY)
    trial.secrets["own"] = {"owner": HOME}
    trial.rule(path=key, owner=HOME, secret="own", format="private-key")
    outcome = trial.spin("on-demand", "cat", key)
    assert outcome.reports("refused", '"own"')
    assert not outcome.reports("looks like")


@pytest.mark.parametrize(
    ("names", "warning", "at_load"),
    [
        ({"object": "libcrypto.so.*", "symbol": "HMAC"}, None, False),
        ({"object": "libcrypto.so.*", "symbol": "HMAC_old"}, "libcrypto.so.3 has no function HMAC_old", True),
        ({"object": "libcrypto.so.1.1", "symbol": "HMAC"}, "no libcrypto.so.1.1 with HMAC", False),
        ({"symbol": "HMAC_old"}, "nothing loaded has a function HMAC_old", False),
    ],
)
def test_a_summary_that_matches_nothing_is_reported(trial, names, warning, at_load):
    function = {**names, "release": {"at": "arg5", "size": 32}}
    trial.file("mac.yaml", json.dumps({"version": 1, "why": "A MAC.", "functions": [function]}).encode())
    path = trial.secret("key", PEER, KEY, release="./mac.yaml")
    outcome = trial.spin("on-demand", "sh", "-c", '"$@"; true', "sh", encodings(), "mac", path)
    messages = outcome.stderr.decode()
    assert messages.count("matches nothing") == bool(warning)
    if warning:
        assert outcome.reports("./mac.yaml", warning)
        assert (messages.index(warning) < messages.index("refused write")) == at_load
