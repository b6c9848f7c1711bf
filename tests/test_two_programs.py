"""Two scripts that give the same responses look the same to the CDN, and two rule sets to the customer.

Each control has the shipped summary without its heap, and `addresses: public` in place of that.
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from guest import build
from test_branches import without_noise
from test_deltas import describe, differences, envelopes, renumber

from lab import Key, wait_until
from lab.deployment import CAPTURE, REPOSITORY
from lab.leaks import _resident
from lab.rules import BOTH_SIDES, RULES
from lab.scripts import PRIVATE_SCRIPT, SCRIPT, Shop, give

pytestmark = pytest.mark.long

PROGRAM_END = 1 << 44
NUMBER_OF_MOVES = "the number of moves"
REQUESTS = ["/quote?item=teapot", "/", "/quote?item=kettle", "/quote?item=teapot"]
OTHER_SCRIPT = """
const stock = new Array(40).fill(0).map((_, n) => Buffer.from("lot " + n).toString("base64"));
const depth = n => n ? 1 + depth(n - 1) : 0;
function quote(request) {
    const item = request.args.item;
    if (!/^t[a-e]+pot$/.test(item)) return ["Not for", "sale.\\n"].join(" ");
    let sum = depth(74);
    stock.slice(11).forEach(() => { sum += 100; });
    return `One ${item} is ${sum} cents.\\n`;
}
export default { quote };
"""
OTHER_RULES = """
SecRuleEngine On
SecRule REQUEST_METHOD "!@within GET HEAD" "id:7,phase:1,deny,status:405"
SecRule REQUEST_HEADERS:User-Agent|ARGS "@rx (?i)[qzj]+uoll" "id:88,phase:2,t:lowercase,deny"
SecRule REQUEST_FILENAME "@endsWith 85f" "id:999,phase:1,deny,msg:'Bandicoot'"
SecAction "id:5,phase:1,pass,nolog,setvar:tx.score=3"
"""


def of_one_length(*texts):
    """A file's size is public."""
    return [text.ljust(max(map(len, texts))) for text in texts]


def without_heap(lab, policy, name):
    shipped = (REPOSITORY / "policies" / f"{name}.yaml").read_text()
    (lab.directory / "control.yaml").write_text(re.sub(r" *(resident|postpone): .*\n", "", shipped))
    separator = ", " if f"[{name}] }}" in policy else "\n    "
    return policy.replace(
        f"[{name}]", f"[./control.yaml]{separator}addresses: public{separator}branches: public"
    )


def memory_of(pid):
    """The words of a twin's memory that are not zero, and that are the program's to write."""
    found, mappings = [], Path(f"/proc/{pid}/maps").read_text().splitlines()
    with Path(f"/proc/{pid}/mem").open("rb") as memory:
        for start, end in _resident(pid):
            for mapping in mappings if start < PROGRAM_END else []:
                addresses, access, *_ = mapping.split()
                low, high = (int(address, 16) for address in addresses.split("-"))
                low, high = max(low, start), min(high, end)
                if low < high and access[:3] in ("rw-", "---"):
                    words = np.frombuffer(os.pread(memory.fileno(), high - low, low), "<u8")
                    found += [f"{low + 8 * at:#x}: {words[at]:x}" for at in words.nonzero()[0].tolist()]
    return found


def watch(lab, deployment, host, configuration, requests, key=None):
    """Gives nginx's responses, and as text the moves that a host has received and any twin that it has."""
    capture = host.file(CAPTURE)
    start = capture.stat().st_size
    clock = build("stopped_clock", libraries=("-shared", "-fPIC"))
    under = ["env", "LD_BIND_NOW=1", f"LD_PRELOAD={clock}", build("repeatable"), *deployment.spin()]
    shop = Shop(lab, lab.cdn, configuration, under, key).ready()
    responses = [shop.get(target) for target in [*requests, "/"]]  # The last waits out any clean-up.
    moves = [message for message in envelopes(capture.read_bytes()[start:]) if message.HasField("move")]
    for move in moves:
        for receipt in ("kept", "next"):  # Home's own numbers for snapshots.
            move.move.ClearField(receipt)
    twins = [memory_of(twin) for twin in host.twins()]
    lab.cdn.run("kill", (shop.directory / "nginx.pid").read_text().strip())
    assert shop.process.wait() == 0, shop.process.output()
    wait_until(lambda: not lab.customer.twins(), "the twin to go")
    return responses, renumber([describe(move, b"") for move in moves]) + twins


def differences_so_far(one, other):
    both = min(len(one), len(other))
    return differences(one[:both], other[:both])


def compare(observe, texts):
    """The places and fields that differ between two texts, and not between two runs of either."""
    first, second = of_one_length(*texts)
    (responses, sent), (others, other), (_, again), (_, other_again) = map(observe, [first, second] * 2)
    assert responses == others and {status for status, _ in responses} == {200}
    found = without_noise(differences_so_far(sent, other), differences_so_far(sent, again))
    found = without_noise(found, differences_so_far(other, other_again))
    print({move: lines[:12] for move, lines in found.items()})  # It is shown if the test fails.
    fields = {line.split(":")[0] for lines in found.values() for line in lines}
    return fields if len(sent) == len(other) else fields | {NUMBER_OF_MOVES}


@pytest.mark.parametrize("has_heap", [True, False], ids=["resident", "control"])
def test_two_scripts(lab, deploy, has_heap):
    policy, configuration = ((PRIVATE_SCRIPT / name).read_text() for name in ("policy.yaml", "nginx.conf"))
    deployment = deploy(policy if has_heap else without_heap(lab, policy, "njs/response"), capture=True)

    def observe(script):
        give(lab.customer, "shop.js", script)
        os.utime(lab.customer.file(lab.customer.private / "shop.js"), (0, 0))
        return watch(lab, deployment, lab.cdn, configuration, REQUESTS)

    found = compare(observe, [SCRIPT, OTHER_SCRIPT])
    assert not found if has_heap else len(found) > 100


@pytest.mark.parametrize("has_heap", [True, False], ids=["resident", "control"])
def test_two_rule_sets(lab, deploy, has_heap):
    """Three words differ: nginx's count of the rules, and the depth and top of the lexer's static stack."""
    policy, configuration = ((BOTH_SIDES / name).read_text() for name in ("policy.yaml", "nginx.conf"))
    deployment = deploy(policy if has_heap else without_heap(lab, policy, "modsecurity/rules"), capture=True)
    key = Key(lab.customer, "P-256")
    give(lab.customer, "shop.js", SCRIPT)

    def observe(rules):
        give(lab.cdn, "rules.conf", rules)
        os.utime(lab.cdn.file(lab.cdn.private / "rules.conf"), (0, 0))
        return watch(lab, deployment, lab.customer, configuration, REQUESTS, key)

    found = compare(observe, [RULES, OTHER_RULES])
    assert len(found) <= 3 and NUMBER_OF_MOVES not in found if has_heap else len(found) > 100
