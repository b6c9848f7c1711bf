"""Names in a Spry's tree mean what they do to the kernel: `..` after a link, a final slash, and the like."""

import shutil

import pytest
from guest import HOME, PEER, SOURCES, Trial
from test_access import PYTHON
from test_resources import ON_DEMAND, SECRET

FILES = [
    *("tree/conf", "tree/releases/conf", "tree/releases/v1/version", "tree/releases/v2/version"),
    *("tree/releases/v2/lib/module", "outside/note", "outside/a/b/note"),
]
LINKS = {
    "tree/current": "releases/v2",
    "tree/deep": "current/lib",
    "tree/through": "current/../conf",
    "tree/up": "current/..",
    "tree/dangling": "nowhere",
    "tree/loop": "loop",
    "tree/to-conf": "conf",
    "tree/to-empty": "empty",
    "tree/slashed": "conf/",
    "tree/broken": "missing/../conf",
    "outside/into": "../tree/current",
    "outside/across": "../tree/current/../conf",
    "outside/down": "a/b",
}


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


def plant(top):
    """Each file holds its own name."""
    for name in FILES:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(name)
    for name, target in LINKS.items():
        (top / name).symlink_to(target)
    (top / "tree/empty").mkdir()
    return top


def contents(tree):
    return {path.relative_to(tree): path.is_file() and path.read_text() for path in tree.rglob("*")}


@pytest.mark.parametrize("scenario", ["look", "change", "stay"])
@pytest.mark.parametrize(
    ("owner", "access", "is_elsewhere"),
    [(PEER, "migrate", False), (PEER, "forward", False), (PEER, "forward", True), (HOME, "migrate", False)],
    ids=["migrate", "forward", "not-at-home", "home"],
)
def test_names_resolve_as_they_do_natively(trial, scenario, owner, access, is_elsewhere):
    original, top = plant(trial.directory / "native"), plant(trial.directory / "served")
    tree = top / "tree"
    trial.rule(path=tree / "**", owner=owner, access=access, write=True)
    if is_elsewhere:
        tree = trial.rules[0]["at"] = shutil.move(tree, trial.directory / "elsewhere")
    native = trial.native(*PYTHON, SOURCES / "paths.py", original, scenario)
    outcome = trial.spin(ON_DEMAND, *PYTHON, SOURCES / "paths.py", top, scenario)
    assert native.status == 0 and outcome.stdout.splitlines() == native.stdout.splitlines()
    assert contents(tree) == contents(original / "tree")


def test_a_socket_is_bound_beside_a_links_target(trial):
    tree = plant(trial.directory) / "tree"
    trial.rule(path=tree / "**", owner=PEER, access="forward")
    trial.rule(listen=f"unix:{tree}/**", owner=PEER, access="forward")
    assert trial.spin(ON_DEMAND, *PYTHON, SOURCES / "paths.py", trial.directory, "bind").status == 0
    assert list(tree.rglob("listened")) == [tree / "releases/listened"]


def test_cat_and_rm_reach_the_file_beside_a_links_target(trial):
    tree = plant(trial.directory) / "tree"
    trial.rule(path=tree / "**", owner=PEER, access="forward", write=True)
    outcome = trial.spin(ON_DEMAND, "sh", "-c", 'cd "$0" && cat current/../conf && rm current/../conf', tree)
    assert (outcome.status, outcome.stdout) == (0, b"tree/releases/conf") and not outcome.events("migrate")
    assert (tree / "conf").exists() and not (tree / "releases/conf").exists()


@pytest.mark.parametrize("fields", [{"secret": "conf"}, {"access": "deny"}], ids=["secret", "deny"])
def test_the_rule_is_that_of_the_file_reached(trial, fields):
    tree = plant(trial.directory) / "tree"
    (tree / "releases/conf").write_bytes(SECRET)
    trial.rule(path=tree / "**", owner=PEER, access="forward")
    assert trial.spin(ON_DEMAND, "cat", tree / "current/../conf").stdout == SECRET
    trial.secrets["conf"] = {"owner": PEER}
    trial.rule(path=tree / "releases/conf", owner=PEER, **fields)
    outcome = trial.spin(ON_DEMAND, "cat", tree / "current/../conf")
    assert outcome.stdout == b"" and outcome.reports("refused")


def test_a_link_out_of_a_peers_tree_leads_to_no_file_of_homes(trial):
    tree = plant(trial.directory) / "tree"
    (tree / "out").symlink_to("../outside/a")
    trial.rule(path=tree / "**", owner=PEER, access="forward", write=True)
    outcome = trial.spin(ON_DEMAND, "rm", tree / "out/../note")
    assert outcome.reports("no rule gives") and (trial.directory / "outside/note").exists()
