"""The CDN's rule set in examples/both-sides."""

from lab.scripts import quoted
from lab.servers import EXAMPLES

BOTH_SIDES = EXAMPLES / "both-sides"
RULES = (BOTH_SIDES / "rules.conf").read_text()
# Each is denied by one rule: the status, then a target and curl's options.
ATTACKS = [
    (403, ["/wombat-7c41e9a2d85f"]),
    (403, ["/", "--header", "X-Potoroo-Build: Quokka/58d3b6f1.2"]),
    (406, ["/quote?item=numbat_e04b7a91c377"]),
]


def signatures() -> dict[str, bytes]:
    """What the rules look for. An attack spells these out itself."""
    texts = quoted(RULES, "wombat-7c41e9a2d85f", "X-Potoroo-Build", "Quokka/58d3b6f1", "numbat_e04b7a91c3")
    header = texts["X-Potoroo-Build"]
    # PCRE2 puts the opcode 29 before each literal character.
    compiled = b"".join(bytes([29, letter]) for letter in texts["numbat_e04b7a91c3"])
    return texts | {
        "lower-case header": header.lower(),
        "upper-case header": header.upper(),
        "regex": compiled,
    }


def annotations() -> dict[str, bytes]:
    """What the rules hold besides, and write to the log."""
    return quoted(RULES, "Marsupial botnet", "731904265", "584120937", "926357018")
