"""A secret, guarded or denied file keeps its rule under the names that its owner gives it outside Spin."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from guest import HOME, PEER, TIMEOUT, Trial
from test_outages import kill
from test_resources import ON_DEMAND, POEM, SECRET

from lab import policy, wait_until

# Each gives `private/sub/file` the name `public/sub/file`.
SECOND_NAMES = {
    "hard link": "mkdir public/sub && ln private/sub/file public/sub/file",
    "mounted file": "install -D /dev/null public/sub/file && mount --bind private/sub/file public/sub/file",
    "mounted directory": "mkdir public/sub && mount --bind private/sub public/sub",
    "mounted from": "mv private/sub public && mkdir private/sub && mount --bind public/sub private/sub",
}
MOVES = {
    "file": "mkdir public/sub && mv private/sub/file public/sub",
    "directory": "mv private/sub public",
    "link and remove": "mkdir public/sub && ln private/sub/file public/sub && rm private/sub/file",
}
HIDING = {"secret": {"secret": "token"}, "deny": {"access": "deny"}}
# Who has the files, and the rule for `public`, if any.
LAYOUTS = {
    "home": (HOME, None),
    "home's tree": (HOME, "migrate"),
    "peer": (PEER, "migrate"),
    "forwarded": (PEER, "forward"),
}


def arrange(directory, layout, script="true", others=0):
    """Every command first runs `script`, outside Spin and with mounts of its own."""
    shell = ["sh", "-c", f'cd "$0" && {script} && exec "$@"', directory]
    trial = Trial(directory, ["unshare", "--mount", *shell])
    (directory / "private").mkdir()
    trial.file("private/sub/file", SECRET)
    for number in range(others):
        trial.file(f"private/{number}", b"")
    trial.file("public/poem", POEM)
    owner, access = LAYOUTS[layout]
    trial.secrets["token"] = {"owner": owner}
    if access:
        trial.rule(path=trial.directory / "public/**", owner=owner, access=access, write=True)
    return trial, owner


@pytest.mark.parametrize("way", SECOND_NAMES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("hiding", "pattern", "others"),
    [("secret", "**", 0), ("secret", "**", 300), ("secret", "sub/file", 0), ("deny", "*/f*", 0)],
)
@pytest.mark.sampled
def test_a_second_name_shows_nothing(tmp_path, way, layout, hiding, pattern, others):
    trial, owner = arrange(tmp_path, layout, SECOND_NAMES[way], others)
    trial.rule(path=trial.directory / "private" / pattern, owner=owner, **HIDING[hiding])
    outcome = trial.spin(ON_DEMAND, "head", "-q", "public/sub/file", "public/poem")
    assert outcome.stdout in (POEM, b"") and outcome.reports("refused") and outcome.status != 0


@pytest.mark.parametrize("way", SECOND_NAMES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_second_name_of_an_ordinary_file_works(tmp_path, way, layout):
    trial, owner = arrange(tmp_path, layout, SECOND_NAMES[way])
    trial.rule(path=trial.directory / "private/**/*.key", owner=owner, secret="token")
    assert trial.spin(ON_DEMAND, "head", "-q", "public/sub/file", "public/poem").stdout == SECRET + POEM


@pytest.mark.parametrize("way", MOVES)
@pytest.mark.parametrize("layout", ["home", "forwarded"])
@pytest.mark.parametrize("hiding", HIDING)
def test_a_file_that_is_moved_away_stays_hidden_and_so_does_a_copy_of_a_peers_secret(
    tmp_path, way, layout, hiding
):
    trial, owner = arrange(tmp_path, layout)
    trial.rule(path=trial.directory / "private/**", owner=owner, **HIDING[hiding])
    script = """
        head public/poem > started
        until [ -e moved ]; do sleep 0.02; done
        head -q public/sub/file public/copy
    """
    with ThreadPoolExecutor() as pool:
        running = pool.submit(trial.spin, ON_DEMAND, "sh", "-c", script)
        started = tmp_path / "started"
        wait_until(lambda: started.exists() and started.read_bytes() == POEM, "the program", TIMEOUT)
        Trial(tmp_path).native(
            "sh", "-c", f"cd {tmp_path} && {MOVES[way]} && cp public/sub/file public/copy && touch moved"
        )
        outcome = running.result()
    assert outcome.reports("public/sub/file", "that was", "private/sub/file")
    is_sought = (layout, hiding) == ("forwarded", "secret")
    assert outcome.stdout == (b"" if is_sought else SECRET)
    assert outcome.reports("public/copy", "holds a copy") == is_sought


@pytest.mark.parametrize("layout", ["home", "forwarded"])
@pytest.mark.parametrize(
    ("hiding", "name", "is_published"),
    [
        ("deny", ".index.html.Ab12Cd", True),
        ("deny", ".tmpAb12Cd", True),
        ("deny", ".env", False),
        ("deny", ".env.backup", False),
        ("secret", ".index.html.Ab12Cd", False),
    ],
)
def test_a_denied_temporary_name_leaves_no_mark(tmp_path, layout, hiding, name, is_published):
    trial, owner = arrange(tmp_path, layout)
    trial.rule(path=trial.directory / "public/**/.*", owner=owner, **HIDING[hiding])
    file = trial.file(f"public/{name}", SECRET)
    script = "head public/poem > started; until [ -e moved ]; do sleep 0.02; done; head public/index.html"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(trial.spin, ON_DEMAND, "sh", "-c", script)
        started = tmp_path / "started"
        wait_until(lambda: started.exists() and started.read_bytes() == POEM, "the program", TIMEOUT)
        file.rename(file.with_name("index.html"))
        (tmp_path / "moved").touch()
        outcome = running.result()
    assert outcome.stdout == (SECRET if is_published else b"")
    assert outcome.reports("that was", name) != is_published


@pytest.mark.parametrize("layout", ["home", "forwarded"])
def test_the_target_of_a_secret_link_is_secret_by_its_own_name(tmp_path, layout):
    trial, owner = arrange(tmp_path, layout)
    target = trial.file("public/archived", SECRET)
    trial.rule(path=trial.directory / "private/*/*.key", owner=owner, secret="token")
    assert trial.spin(ON_DEMAND, "head", target).stdout == SECRET
    (tmp_path / "private/sub/live.key").symlink_to(target)
    outcome = trial.spin(ON_DEMAND, "head", target)
    assert outcome.stdout == b"" and outcome.reports("refused")


@pytest.mark.parametrize("way", SECOND_NAMES)
@pytest.mark.parametrize("layout", ["home", "forwarded"])
def test_a_guard_holds_under_a_second_name(tmp_path, way, layout):
    trial, owner = arrange(tmp_path, layout, SECOND_NAMES[way])
    trial.rule(
        path=trial.directory / "private/**",
        owner=owner,
        access=LAYOUTS[layout][1] or "migrate",
        write=True,
        guard={"append_only": True},
    )
    script = (
        "true > public/sub/file; truncate -s 1 public/sub/file; echo >> public/sub/file; head public/sub/file"
    )
    outcome = trial.spin(ON_DEMAND, "sh", "-c", script)
    assert outcome.stdout == SECRET + b"\n" and outcome.reports("refused", "append")


def test_the_directory_above_a_denied_file_cannot_be_renamed(tmp_path):
    trial, owner = arrange(tmp_path, "home")
    trial.rule(path=trial.directory / "private/sub/file", owner=owner, access="deny")
    assert trial.spin(ON_DEMAND, "mv", "private", "open").reports("denied files")
    assert (tmp_path / "private/sub/file").exists()


def test_homes_renamed_secret_stays_hidden_while_its_spry_is_down(lab, deploy):
    token, notes, page, go = (lab.cdn.private / name for name in ("token", "notes", "page", "go"))
    for path in (token, page):
        lab.cdn.file(path).write_text(f"the {path.name}\n")
    rules = f"resources: [{{ path: {token}, owner: cdn, secret: token }}]\n"
    deployment = deploy(policy(lab, "secrets: { token: { owner: cdn } }\n" + rules))
    script = """echo up; until [ -e "$0" ]; do :; done
        for file; do read line < "$file" && echo "$line"; done; echo end"""
    shell = lab.cdn.spawn(*deployment.spin(trace=False), "bash", "-c", script, go, notes, page)
    shell.wait_for_output("up")
    kill(deployment.sprys["cdn"])
    lab.cdn.file(token).rename(lab.cdn.file(notes))
    lab.cdn.file(go).touch()
    shell.wait_for_output("end")
    assert "the page" in shell.output() and "the token" not in shell.output()
    assert lab.cdn.run("cat", notes).stdout == "the token\n"
