"""Control flow that depends on a secret stops the process, and home sees the same whatever the secret is.

Each control runs on a secret with `branches: public`.
"""

import errno
import random
import subprocess

import pytest
from guest import HOME, MODES, PEER, SOURCES, SPIN, Trial, build, scenarios
from test_deltas import differences, observe

from lab import Deployment, Lab, policy

RULES = """
secrets:
  data: { owner: customer, visits: process }
  open: { owner: customer, visits: process, branches: public }
resources:
  - { path: /run/customer/data, owner: customer, secret: data }
  - { path: /run/customer/text, owner: customer, secret: data, format: lines }
  - { path: /run/customer/open, owner: customer, secret: open }
"""
FILE = "{}"
STOPPED = 125
SECRETS = [b"Apple pie, 31 figs\nAnd cream  9\n", b"Bun:4.0+2\tx=7;rye_\nbbbbbbbbbbbb\n"]
TOOLS = {
    "grep": ["grep", "-c", "A", FILE],
    "sed": ["sed", "-n", "/figs/=", FILE],
    "awk": ["mawk", "-W", "random=1", "{ print NF }", FILE],
    "unexpand": ["unexpand", "-a", FILE],
    "sort": ["sort", "-C", "-r", FILE],
    "uniq": ["uniq", "-w", "1", "-d", FILE],
    "cut": ["cut", "-s", "-d", ",", "-f", "9", FILE],
    "fold": ["fold", "-s", "-w", "9", FILE],
    "fmt": ["fmt", "-w", "9", FILE],
    "od": ["od", "-c", FILE],
    "expand": ["expand", FILE],
    "perl": ["perl", "-ne", "for $c (/./g) { print grep { $_ eq $c } map { chr } 32..126 }", FILE],
}


def without_noise(found, noise):
    """Programs keep times and inode numbers. Those words differ for one secret too, when it is run again."""
    addresses = {line.split()[0] for lines in noise.values() for line in lines if line.startswith("0x")}
    found = {
        key: [line for line in lines if line.split()[0] not in addresses] for key, lines in found.items()
    }
    return {key: lines for key, lines in found.items() if lines}


@pytest.fixture(scope="module")
def views():
    """Runs a command on each of two secrets, and gives what differs at home, and the first result."""
    with Lab() as lab:
        deployment = Deployment(lab, policy(lab, RULES))
        deployment.serve(capture=True)
        planted = set()

        def views(name, command, secrets=SECRETS):
            path = lab.customer.private / name
            command = [path if word == FILE else word for word in command]
            if command[0] not in planted:  # The customer asks for a program's files only once.
                planted.add(command[0])
                observe(lab, deployment, path, secrets[0], *command)
            runs = [observe(lab, deployment, path, secret, *command) for secret in [*secrets, secrets[0]]]
            (first, sent), (second, other), (_, again) = runs
            shown = [(result.returncode, result.stdout, result.stderr) for result in (first, second)]
            if shown[0] != shown[1] or len(sent) != len(other):
                return shown, first
            return without_noise(differences(sent, other), differences(sent, again)), first

        yield views


@pytest.fixture
def trial(tmp_path):
    trial = Trial(tmp_path)
    trial.branches = "secret"
    return trial


def shown(trial, command, **fields):
    """What a command shows of each secret, when it is home's own."""
    path = trial.secret("data", HOME, b"", **fields)
    for secret in SECRETS:
        path.write_bytes(secret)
        yield trial.spin("on-demand", *(path if word == FILE else word for word in command)).behaviour


@pytest.mark.parametrize("way", scenarios("branches", "LEAK"))
def test_every_way_to_branch_stops_alike(views, trial, way):
    command = [build("branches"), way, FILE]
    found, result = views("data", command)
    assert (result.returncode, result.stdout, found) == (STOPPED, "0\n", {})
    assert '"data"' in result.stderr and "`branches:`" in result.stderr
    first, second = shown(trial, command, branches="public")
    assert first != second and first[0] == second[0] == 0


@pytest.mark.parametrize("way", ["memchr", "strlen_of_what_is_computed", "line_end_by_address"])
def test_public_line_ends_give_nothing_else_away(views, way):
    found, result = views("text", [build("branches"), way, FILE])
    assert (result.returncode, found) == (STOPPED, {})


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.sampled
def test_a_text_tool_shows_home_nothing(views, tool):
    assert not views("data", TOOLS[tool])[0]
    assert views("open", TOOLS[tool])[0]


def generated(seed):
    """A program that mixes a secret with tables, arithmetic and branches, and prints all that is public."""
    generator = random.Random(seed)

    def value(depth):
        if not depth:
            return generator.choice(["s[{}]", "t[{}]", "p[{}]", "p[{}]", "{}"]).format(generator.randrange(8))
        forms = ["table[(unsigned char)({})]", "({} + {})", "({} ^ {})", "({} * {} >> 3)", "({} < {})"]
        return generator.choice(forms).format(value(depth - 1), value(depth - 1))

    def public():
        return f"p[{generator.randrange(8)}]"

    def statement(depth):
        inner = (lambda: statement(depth - 1)) if depth else public
        condition = value(1) if generator.random() < 0.4 else public()
        return generator.choice(
            [
                f"t[{generator.randrange(8)}] = {value(2)};",
                f"t[{public()} & 7] += {value(2)};",
                f"{public()} += table[{public()}];",
                f'printf("%d\\n", {public()}); fflush(stdout);',
                f"if ({condition} & 1) {{ {public()}++; {inner()}; }}",
                f"for (int i = {condition} & 3; i--;) {{ {public()} += 3; {inner()}; }}",
                f"steps[{condition} & 1]();",
            ]
        )

    return f"""SCENARIO(p{seed}) {{
        read_secret(arguments[0], (void *)s);
        {" ".join(statement(2) for _ in range(12))}
        emit((void *)p, 8);
    }}"""


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.long)], ids=str)
def test_generated_programs_show_home_nothing(views, seeds):
    table = ", ".join(map(str, random.Random(0).randbytes(256)))
    prelude = f"""#include "{SOURCES}/guest.h"
        static volatile unsigned char s[SECRET_SIZE], t[8], p[8] = {{1, 2, 3, 4, 5, 6, 7, 8}};
        static const unsigned char table[] = {{{table}}};
        static void up(void) {{ p[0]++; }}
        static void down(void) {{ p[0]--; }}
        static void (*volatile steps[])(void) = {{up, down}};
    """
    program = build("branches").with_name(f"generated-{seeds.start}")
    source = "\n".join([prelude, *map(generated, seeds)]).encode()
    subprocess.run(
        ["cc", "-std=gnu2x", "-w", "-O1", "-o", program, "-xc", "-"], input=source, check=True, timeout=120
    )
    statuses, leaks = set(), False
    for seed in seeds:
        secrets = [random.Random(f"{seed} {side}").randbytes(32) for side in "ab"]
        found, result = views("data", [program, f"p{seed}", FILE], secrets)
        assert not found, f"seed {seed}"
        statuses.add(result.returncode)
        leaks = leaks or (result.returncode and views("open", [program, f"p{seed}", FILE], secrets)[0])
    assert statuses == {0, STOPPED} and leaks


VERDICT = b"""
version: 1
why: Whether the first letter is a capital says little.
functions: { symbol: verdict, branches: true }
"""


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("owner", [PEER, HOME])
@pytest.mark.parametrize(
    ("scenario", "verdicts"),
    [
        ("inside_then_outside", 3),
        ("handler_inside", 1),
        ("after_longjmp", 1),
        ("after_swapcontext", 2),
        ("while_unwinding", 1),
    ],
)
def test_a_summary_allows_branches_during_its_call_alone(trial, mode, owner, scenario, verdicts):
    trial.file("verdict.yaml", VERDICT)
    path = trial.secret("data", owner, SECRETS[0], release="./verdict.yaml")
    outcome = trial.spin(mode, build("branches", libraries=("-fexceptions",)), scenario, path)
    assert (outcome.status, outcome.stdout) == (STOPPED, b"1\n" * verdicts)
    assert outcome.reports("stopped in is_capital", "branches on a labelled value")


def test_an_allowed_instruction_shows_only_the_flag_that_it_tests(trial):
    entry = f"{{ symbol: first, code: '7400 {'48b88877665544332211' * 3}', public_input: flags }}"
    trial.file("first.yaml", f"version: 1\nwhy: One letter.\nfunctions: {entry}".encode())
    command = [build("branches"), "two_branches", trial.secret("data", PEER, SECRETS[0])]
    assert trial.spin("on-demand", *command).reports("stopped", "`je ")
    trial.secrets["data"]["release"] = "./first.yaml"
    assert trial.spin("on-demand", *command).reports("stopped", "`jb ")


def test_an_instruction_under_a_breakpoint_may_touch_a_guarded_page(trial):
    trial.file("peek.yaml", b"version: 1\nwhy: A count.\nfunctions: { symbol: peek, public_input: arg1 }")
    path = trial.secret("data", HOME, SECRETS[0], release="./peek.yaml")
    assert trial.spin("on-demand", build("neighbour"), path).behaviour == (0, b"7\n", [])


def locate(trial, fields, *options):
    entry = f"{{ object: 'located*', symbol: first, {fields} }}"
    trial.file("first.yaml", f"version: 1\nwhy: One guess.\nfunctions: {entry}".encode())
    path = trial.secret("data", HOME, SECRETS[0], release="./first.yaml")
    return trial.spin("on-demand", build("located", libraries=("-lcrypto", "-s", *options)), path)


@pytest.mark.parametrize("option", ["-O0", "-O2", "-fno-plt", "-fcf-protection", "-Wl,-z,ibtplt"])
@pytest.mark.parametrize("effect", ["branches: true", "branch_after: CRYPTO_memcmp, public_input: flags"])
def test_a_function_is_found_by_what_it_uses_however_it_is_built(trial, option, effect):
    outcome = locate(trial, f'strings: "first says no\\n", calls: fsync, {effect}', option)
    assert (outcome.status, outcome.stdout) == (STOPPED, b"first says no\n")


@pytest.mark.parametrize("uses", ["calls: [CRYPTO_memcmp, fsync]", "strings: absent"], ids=["two", "none"])
def test_a_secret_is_refused_unless_just_one_function_fits(trial, uses):
    outcome = locate(trial, f"{uses}, branches: true")
    assert (outcome.status, outcome.stdout) == (2, b"") and outcome.reports(
        "matches nothing", "another build"
    )


def test_a_summary_allows_branches_only_on_the_secret_that_lists_it(trial):
    trial.file("verdict.yaml", VERDICT)
    trial.secret("other", PEER, SECRETS[1], release="./verdict.yaml")
    path = trial.secret("data", PEER, SECRETS[0])
    outcome = trial.spin("on-demand", build("branches"), "inside_then_outside", path)
    assert (outcome.status, outcome.stdout) == (STOPPED, b"")


@pytest.mark.parametrize("owner", [PEER, HOME])
def test_lines_can_be_read_and_measured_but_not_printed(trial, owner):
    command = [build("branches"), "line_lengths", trial.secret("data", owner, b"hunter2\r\n\nswordfish")]
    assert trial.spin("on-demand", *command).status == STOPPED
    trial.rules[-1]["format"] = "lines"
    outcome = trial.spin("on-demand", *command)
    assert trial.native(*command).stdout == outcome.stdout + b"swor"
    assert outcome.status == errno.EACCES and outcome.reports("refused write")


def test_a_file_of_lines_takes_no_secret(trial):
    """Reading it back would show which of the bytes were line ends."""
    path = trial.secret("data", HOME, b"hunter2")
    command = ["dd", f"if={path}", f"of={path}", "conv=notrunc"]
    assert trial.spin("on-demand", *command).status == 0
    trial.rules[-1]["format"] = "lines"
    assert trial.spin("on-demand", *command).reports("refused write", "`format: lines`")


def test_a_variable_is_text(trial):
    trial.wrapper, trial.secrets = ["env", "TOKEN=Hunter2"], {"token": {"owner": HOME, "env": "TOKEN"}}
    outcome = trial.spin("on-demand", "sh", "-c", '"$0" variable_length; exit', build("branches"))
    assert (outcome.status, outcome.stdout) == (STOPPED, b"7\n") and outcome.reports("is_capital")


@pytest.mark.parametrize("owner", [PEER, HOME])
def test_freeing_a_secret_is_no_branch_on_it(trial, owner):
    outcome = trial.spin(
        "on-demand", build("branches"), "free_and_grow", trial.secret("data", owner, SECRETS[0])
    )
    assert (outcome.status, outcome.stdout) == (0, b"0\n1\n")


def test_check_says_what_public_branches_give_away(trial):
    for branches in ("secret", "public"):
        trial.secrets = {"data": {"owner": PEER, "branches": branches}}
        said = trial.native(SPIN, "check", trial.policy()).stdout
        assert (b"can give all of it away" in said) == (branches == "public")
