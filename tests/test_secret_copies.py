"""A secret that is no key stays hidden when its owner copies it, or renames it around a restart of Spry."""

import base64
import gzip
import os
import shutil
import zlib
from pathlib import Path
from urllib.parse import quote

import pytest
from guest import PEER, Trial
from test_access import PYTHON
from test_archives import Packer, tarred, zipped
from test_health import diagnosis
from test_outages import kill
from test_privilege import ALICE, as_user, public
from test_resources import ON_DEMAND
from test_stray_keys import FILLER, openssl

from lab import Deployment, Lab, policy, wait_until
from lab.deployment import IDENTITY, SPRY, STATE

TOKEN, PAGE = "correct horse battery staple\n", "Nothing to hide on this page\n"
LIST, VALUES = STATE / "spry.inodes", STATE / "spry.values"


def forwarding(directory: Path, write: bool = False) -> tuple[Trial, Path]:
    trial = Trial(directory)
    token = trial.file("site/token", TOKEN.encode())
    trial.secrets["token"] = {"owner": PEER}
    trial.rule(path=token.with_name("**"), owner=PEER, access="forward", write=write)
    trial.rule(path=token, owner=PEER, secret="token")
    return trial, token


def assert_refused_unless_exposed(trial: Trial, path: Path, cause: str) -> None:
    page = trial.file("site/page.bak", PAGE.encode())
    outcome = trial.spin(ON_DEMAND, "head", "-q", path, page)
    assert outcome.stdout == PAGE.encode() and outcome.reports(cause, "site/token", "expose_private_keys")
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, "head", path).stdout == path.read_bytes()


FORMS: dict[str, Packer] = {
    "exact": lambda data: data,
    "edited": lambda data: b"export TOKEN='" + data.strip() + b"'",
    "deep": lambda data: FILLER + data + FILLER,
    "kubernetes": lambda data: b"kind: Secret\ndata:\n  token: " + base64.b64encode(data),
    "url": lambda data: b"https://shop/?token=" + quote(data).encode(),
    "log": lambda data: b"GET /?token=" + data.replace(b" ", rb"\x20"),
    "hex": lambda data: data.hex().encode(),
    "tar": tarred,
    "tgz": lambda data: gzip.compress(tarred(data)),
    "zip": zipped,
    "zlib": zlib.compress,
    "cloud-init": lambda data: b"content: " + base64.b64encode(gzip.compress(FILLER + data)),
}


@pytest.mark.parametrize("write", [False, True])
def test_a_copy_is_refused_in_any_form_and_other_text_is_not(tmp_path: Path, write: bool) -> None:
    trial, _ = forwarding(tmp_path, write)
    copies = [trial.file(f"site/{name}", form(TOKEN.encode())) for name, form in FORMS.items()]
    others = [trial.file(f"site/other-{name}", form(PAGE.encode())) for name, form in FORMS.items()]
    script = 'for file; do cat "$file" > got && cmp -s got "$file" && echo "$file"; done'

    def readable() -> list[Path]:
        outcome = trial.spin(ON_DEMAND, "sh", "-c", script, "sh", *copies, *others, traced=False)
        assert TOKEN.strip().encode() not in outcome.stderr
        assert trial.rules[0].get("expose_private_keys") or all(
            outcome.reports(f"{it}: it holds a copy") for it in copies
        )
        return [Path(line) for line in outcome.stdout.decode().split()]

    assert readable() == others
    trial.rules[0]["expose_private_keys"] = True
    assert readable() == copies + others


def test_only_the_secret_fields_of_a_file_are_sought(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path)
    trial.rules[1] |= {"format": "ini", "fields": ["password"]}
    token.write_bytes(
        (template := b"[client]\nhost = db.example.com\nuser = shop\npassword = ") + b"hunter22"
    )
    assert trial.spin(ON_DEMAND, "cat", trial.file("site/template", template)).stdout == template
    assert_refused_unless_exposed(trial, trial.file("site/url", b"mysql://shop:hunter22@db"), "holds a copy")


def test_a_plain_password_and_an_excerpt_are_refused(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path)
    line = b"The merger with Acme closes on 3 March, at 41.50 a share.\n"
    token.write_bytes(
        b"".join(b"Item %d of the agenda\n" % n for n in range(99)) + line + b"password = sunshine\n"
    )
    other = trial.file("site/weather", b"Item 7 of the agenda\nA day of sunshine\n")
    copies = [trial.file("site/history", b"mysql -psunshine\n"), trial.file("site/mail", b"> " + line)]
    outcome = trial.spin(ON_DEMAND, "cat", other, *copies)
    assert outcome.stdout == other.read_bytes() and all(
        outcome.reports(f"{it}: it holds a copy") for it in copies
    )


def test_no_byte_of_a_copy_is_read_from_a_fifo_and_a_guess_is_no_copy(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path, write=True)
    os.mkfifo(fifo := token.with_name("fifo"))
    os.link(fifo, outside := trial.directory / "fifo")
    script = f"""import os
ours, owners = os.open("{fifo}", os.O_RDWR), os.open("{outside}", os.O_RDWR)
for writer, data in zip([owners, ours, owners, owners], 2 * {[PAGE.encode(), TOKEN.encode()]}):
    os.write(writer, data)
    for _ in data: os.write(1, os.read(ours, 1))
"""
    outcome = trial.spin(ON_DEMAND, *PYTHON, "-c", script, traced=False)
    assert outcome.stdout.decode() == PAGE + TOKEN + PAGE and outcome.reports("fifo: it holds a copy")
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, *PYTHON, "-c", script, traced=False).stdout.decode() == 2 * (PAGE + TOKEN)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("write(ours, PAGE); write(owners, TOKEN)", None),
        ("write(owners, TOKEN); write(ours, PAGE)", None),
        ("write(ours, b'get abc'); read(owners, 99); write(owners, TOKEN)", None),
        ("write(ours, b'status'); read(owners, 99); write(owners, b'ok: status')", "ok: status"),
        ("write(owners, b'+'); write(ours, TOKEN + b'+' + TOKEN)", f"+{TOKEN}+{TOKEN}"),
    ],
    ids=["after", "before", "in-reply", "innocent-reply", "guess"],
)
def test_so_it_is_where_both_write(tmp_path: Path, steps: str, expected: str | None) -> None:
    trial, token = forwarding(tmp_path, write=True)
    os.mkfifo(fifo := token.with_name("fifo"))
    os.link(fifo, outside := trial.directory / "fifo")
    script = f"""from os import *
ours, owners = open("{fifo}", O_RDWR), open("{outside}", O_RDWR)
PAGE, TOKEN = {PAGE.encode()}, {TOKEN.encode()}
{steps}
set_blocking(ours, False)
while True: write(1, read(ours, 999))
"""
    outcome = trial.spin(ON_DEMAND, *PYTHON, "-c", script, traced=False)
    assert outcome.stdout.decode() == (expected or "")
    assert outcome.reports("fifo: it holds a copy") == (expected is None)


def test_a_fifo_that_is_searched_for_copies_waits_and_ends_as_any_does(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path)
    os.mkfifo(fifo := token.with_name("fifo"))
    os.link(fifo, outside := trial.directory / "fifo")
    outcome = trial.spin(ON_DEMAND, "sh", "-c", f"seq 99999 > {outside} & cat {fifo}", traced=False)
    assert outcome.stdout == trial.native("seq", 99999).stdout


def run(trial: Trial, script: str) -> list[str]:
    """Runs Python in the site. `owner` opens a file of it outside Spry, and `show` prints if a call works."""
    (trial.directory / "outside").mkdir(exist_ok=True)
    (file := trial.directory / "site/file").touch()
    (other := trial.directory / "outside/file").unlink(missing_ok=True)
    os.link(file, other)
    prelude = f"""import gzip, os
os.chdir("{file.parent}")
TOKEN, owner = {TOKEN.encode()}, lambda mode: open("{other}", mode, 0)
def show(call):
    try: call(); print("works")
    except PermissionError: print("refused")
def read(name="file"): show(lambda: open(name, "rb").read())
def write(data, mode="ab"): open("file", mode, 0).write(data)
"""
    outcome = trial.spin(ON_DEMAND, *PYTHON, "-c", prelude + script, traced=False)
    assert outcome.status == 0
    return outcome.stdout.decode().split()


# What a visitor, or the owner's routine, may do to a file that has a right guess in it.
AFTER_A_GUESS = """write(b"." * 9000 + TOKEN + b"." * 9000); read()
write(b"more"); read()
write(b"over", "r+b"); read()
os.truncate("file", 15000); read()
os.ftruncate(os.open("file", os.O_WRONLY), 20000); read()
os.utime("file", (1, 1)); read()
os.utime(os.open("file", os.O_RDONLY), (2, 2)); read()
os.chmod("file", 0o444); os.link("file", "link"); os.rename("link", "moved"); read("moved")
owner("ab").write(b"a line of the owner's"); read(); write(b"more"); read()
write(gzip.compress(TOKEN), "wb"); read()
owner("ab").write(gzip.compress(b"more")); read()
write(TOKEN[:9], "wb"); owner("ab").write(TOKEN[9:]); read()
owner("wb").write(TOKEN[:9]); write(TOKEN[9:]); read()
"""


def test_no_change_makes_a_guess_count_as_a_copy(tmp_path: Path) -> None:
    trial, _ = forwarding(tmp_path, write=True)
    assert run(trial, AFTER_A_GUESS) == ["works"] * AFTER_A_GUESS.count("read(")
    # Another Spry knows the same, and the same bytes from the owner are a copy.
    assert run(trial, "read(); owner('wb').write(b'.' + TOKEN); read()") == ["works", "refused"]


def test_a_guess_is_no_copy_where_files_have_no_extended_attributes(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path, write=True)
    mount = (
        f'mount -t ramfs site {token.parent} && printf "{TOKEN}" | tee {token} > {token.parent}/copy && "$@"'
    )
    trial.wrapper = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    # This file system cannot skip a hole either.
    script = f"""cd {token.parent}; printf "$0" > guess; cat guess copy
truncate -s 1G far; printf "$0" | dd of=far bs=64 seek=32M conv=notrunc; tail -c {len(TOKEN)} far"""
    outcome = trial.spin(ON_DEMAND, "sh", "-c", script, TOKEN)
    assert outcome.stdout == 2 * TOKEN.encode() and outcome.reports("copy: it holds a copy")


def test_nor_is_one_that_is_added_at_an_offset_while_the_owner_appends(tmp_path: Path) -> None:
    trial, _ = forwarding(tmp_path, write=True)
    script = """import time
held, log = os.open("file", os.O_RDWR | os.O_APPEND), owner("ab")
if (child := os.fork()) == 0:
    for _ in range(3000): log.write(b"." * 99); time.sleep(0.0001)
    os._exit(0)
while os.waitpid(child, os.WNOHANG)[0] == 0:
    os.pwrite(held, TOKEN, 0); os.pread(held, 1, os.fstat(held).st_size - 1)
print(os.lseek(held, 0, os.SEEK_CUR)); read(); log.write(TOKEN); read()"""
    assert run(trial, script) == ["0", "works", "refused"]


def test_a_visitor_cannot_spell_out_a_refused_file_by_writing_a_secret_one(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path, write=True)
    stray = trial.file("site/stray", key := openssl("genpkey", "-algorithm", "ed25519"))
    token.write_bytes(key.splitlines()[1][-24:])
    assert trial.spin(ON_DEMAND, "cat", stray).reports("holds a copy")
    trial.rules[1]["write"] = True
    outcome = trial.spin(ON_DEMAND, "cat", stray, trial.file("site/exact", token.read_bytes()))
    assert outcome.reports("stray: it holds a private key") and outcome.reports("exact: it holds a copy")


def test_a_copy_that_the_owner_puts_in_a_visitors_file_is_refused(tmp_path: Path) -> None:
    trial, _ = forwarding(tmp_path, write=True)
    script = """held = os.open("file", os.O_RDWR)
for mode in "ab", "r+b", "wb":
    write(b"." * 9000, "wb"); os.pread(held, 9, 0); then = os.stat("file").st_mtime_ns
    time.sleep(0.02); owner(mode).write(TOKEN); os.utime("file", ns=(then, then))
    read(); show(lambda: os.pread(held, 9999, 0))
write(gzip.compress(b"mine"), "wb"); owner("ab").write(gzip.compress(9 * TOKEN)); read()
"""
    assert run(trial, "import time; " + script) == ["refused"] * 7
    trial.rules[0]["expose_private_keys"] = True
    assert run(trial, "import time; " + script) == ["works"] * 7


# The owner puts a copy far from the end, and makes the file longer.
EDIT = """def edit(data):
    file = owner("r+b"); file.seek(50_000); file.write(data); file.seek(0, 2); file.write(b"more")
def anew(): write(b"." * 999_999, "wb")
"""


def test_so_is_one_that_it_puts_further_up(tmp_path: Path) -> None:
    trial, _ = forwarding(tmp_path, write=True)
    script = """anew(); edit(DATA); read()
anew(); edit(DATA); write(b"later"); read()
anew(); edit(DATA); show(lambda: os.pwrite(os.open("file", os.O_WRONLY), b"#", 50_003))
anew(); edit(DATA); show(lambda: os.truncate("file", 50_020))
anew(); edit(gzip.compress(9 * DATA)); read()
anew(); then = os.stat("file").st_mtime_ns; os.pwrite((file := owner("r+b")).fileno(), DATA, 50_000)
os.utime(file.fileno(), ns=(then, then)); read()
anew(); edit(DATA); write(b"later")
"""
    for data, result in (PAGE, "works"), (TOKEN, "refused"):
        assert run(trial, f"DATA = {data.encode()}\n{EDIT}{script}") == [result] * 6
        # Another Spry has only the file's attribute to go by.
        assert run(trial, "read()") == [result]


def test_a_long_files_mark_outlasts_spry(tmp_path: Path) -> None:
    trial, _ = forwarding(tmp_path, write=True)
    script = """write(TOKEN + b"." * (9 << 20), "wb"); os.truncate("file", 1 << 40)
os.pwrite(os.open("file", os.O_WRONLY), TOKEN, 1 << 30)"""
    look = 'show(lambda: open("file", "rb").read(99))'
    assert run(trial, script) == [] and run(trial, f"write(TOKEN); {look}") == ["works"]
    assert run(trial, f'os.truncate("file", 99_999); {look}') == run(trial, look) == ["works"]
    assert run(trial, f"{EDIT}edit(b'#'); {look}") == ["refused"]


@pytest.mark.parametrize("form", ["deep", "tgz", "cloud-init"])
def test_a_visitor_cannot_make_a_copy_its_own_or_break_it_up(tmp_path: Path, form: str) -> None:
    trial, _ = forwarding(tmp_path, write=True)
    script = """more = gzip.compress(b"more")
show(lambda: write(more))
show(lambda: os.ftruncate(os.open("file", os.O_WRONLY), os.path.getsize("file") - 1))
show(lambda: write(b"#", "r+b"))
"""
    file = trial.file("site/file", copy := FORMS[form](TOKEN.encode()))
    assert run(trial, script + "show(lambda: os.truncate('file', 99))") == ["refused"] * 4
    assert file.read_bytes() == copy
    assert run(trial, "write(b'new', 'wb'); read()") == ["works"]
    file.write_bytes(FORMS[form](PAGE.encode()))
    assert run(trial, script)[:2] == ["works"] * 2


def test_a_guarded_file_is_searched_and_marked_too(tmp_path: Path) -> None:
    trial, _ = forwarding(tmp_path, write=True)
    trial.rules[0]["guard"] = {"append_only": True}
    script = """held = os.open("file", os.O_RDWR | os.O_APPEND); look = lambda: os.pread(held, 999, 0)
os.write(held, TOKEN); show(look); read(); owner("ab").write(TOKEN); show(look); read()"""
    assert run(trial, script) == ["works", "works", "refused", "refused"]


@pytest.mark.parametrize(
    "name",
    ["token~", ".token.un~", "#token#", "token.dpkg-old", "token.~2~", "token.1.gz", "token.bak.2026-01-31"],
)
def test_a_backup_is_refused_after_the_secret_has_changed(tmp_path: Path, name: str) -> None:
    trial, token = forwarding(tmp_path, write=True)
    backup = trial.file(f"site/{name}", token.read_bytes())
    token.write_text("another token altogether\n")
    assert_refused_unless_exposed(trial, backup, "backup")


def test_a_program_cannot_give_a_backup_an_ordinary_name(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path, write=True)
    trial.file("site/token~", TOKEN.encode())
    trial.file("site/page~", PAGE.encode())
    script = (
        f"cd {token.parent}; mv token~ token.old; ln token.old a; mv token.old b; mv page~ page; cat a b page"
    )
    outcome = trial.spin(ON_DEMAND, "sh", "-c", script)
    assert outcome.stdout == PAGE.encode() and outcome.reports("only its owner can rename it")
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, "sh", "-c", script).stdout.decode() == 2 * TOKEN + PAGE


def test_a_visitor_cannot_test_a_guess_by_writing_it(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path, write=True)
    trial.rule(path=(link := trial.directory / "link"), owner=PEER, access="forward")
    link.symlink_to(guess := token.with_name("guess"))
    outcome = trial.spin(ON_DEMAND, "sh", "-c", f'printf "$0" > {guess}; head -q {guess} {link}', TOKEN)
    assert outcome.stdout == 2 * TOKEN.encode()


class Site:
    """The customer's forwarded directory, with `token` and `page` in it."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.path = lab, lab.customer.private
        self.directory = lab.customer.file(self.path)
        (self.directory / "token").write_text(TOKEN)
        (self.directory / "page").write_text(PAGE)
        rules = f"""secrets: {{ token: {{ owner: customer, release: hmac }} }}
resources:
  - {{ path: {self.path}/token*, owner: customer, secret: token }}
  - {{ path: {self.path}/**, owner: customer }}
"""
        self.deployment = Deployment(lab, policy(lab, rules))
        self.deployment.serve()

    def stop(self) -> None:
        self.deployment.sprys["customer"].stop()

    def start(self) -> None:
        self.deployment.sprys["cdn"].stop()
        self.deployment.serve()

    def read(self, name: str) -> str:
        """The file's text, or what Spin says in its place."""
        outcome = self.lab.cdn.run(*self.deployment.spin(), "head", self.path / name, check=False)
        return outcome.stdout + outcome.stderr


@pytest.mark.parametrize("when", ["before the stop", "while down"])
def test_an_earlier_value_is_refused_after_a_restart(lab: Lab, when: str) -> None:
    site = Site(lab)
    (site.directory / "notes").write_text(f"It was {TOKEN}")
    if when == "while down":
        kill(site.deployment.sprys["customer"])
    (site.directory / "token").write_text(later := "another token altogether\n")
    (site.directory / "news").write_text(f"It is {later}")
    for _ in range(2):
        site.stop()
        site.start()
        assert "holds a copy of an earlier value" in site.read(
            "notes"
        ) and "holds a copy of the" in site.read("news")
    stored = lab.customer.file(VALUES)
    assert b"token" not in stored.read_bytes() and stored.stat().st_mode & 0o077 == 0
    site.stop()
    stored.unlink()
    site.start()
    assert "holds a copy" in site.read("news") and TOKEN in site.read("notes")


@pytest.mark.long
@pytest.mark.parametrize("by_reload", [True, False])
def test_no_change_of_key_forgets_earlier_values(lab: Lab, by_reload: bool) -> None:
    site = Site(lab)
    (site.directory / "notes").write_text(f"It was {TOKEN}")
    (site.directory / "token").write_text("another token altogether\n")
    assert "holds a copy" in site.read("notes")
    file, old = site.deployment.policy, site.deployment.public_keys["customer"]
    file.write_text(file.read_text().replace(old, site.deployment.new_key(lab.customer)))
    if by_reload:
        lab.customer.run(SPRY, "reload")
    site.stop()
    site.start()
    assert ("holds a copy" if by_reload else "sealed under another key") in site.read("notes")
    assert (site.read("page") == PAGE) == by_reload
    site.stop()
    lab.customer.file(VALUES).unlink()
    site.start()
    assert TOKEN in site.read("notes")


def test_earlier_values_that_cannot_be_written_or_read_are_named(lab: Lab) -> None:
    site, stored = Site(lab), lab.customer.file(VALUES)
    before = stored.read_bytes()
    (obstacle := lab.customer.file(f"{VALUES}.new")).mkdir()
    (site.directory / "token").write_text("another token altogether\n")
    site.deployment.sprys["customer"].wait_for_output(
        f"cannot write the earlier values of secret files, {VALUES}"
    )
    assert str(VALUES) in diagnosis(lab.customer) and site.read("page") == PAGE
    obstacle.rmdir()
    site.stop()
    assert stored.read_bytes() != before
    stored.write_bytes(damaged := stored.read_bytes()[:-1])
    site.start()
    assert f"{VALUES}: it is damaged" in site.read("page") and str(VALUES) in diagnosis(lab.customer)
    site.stop()
    assert stored.read_bytes() == damaged


@pytest.mark.parametrize("when", ["before the stop", "while down", "after a crash"])
def test_a_rename_is_known_after_a_restart(lab: Lab, when: str) -> None:
    site = Site(lab)
    if when == "while down":
        site.stop()
    if when == "after a crash":
        kill(site.deployment.sprys["customer"])
    (site.directory / "token").rename(site.directory / "notes")
    for _ in range(2):
        site.stop()
        site.start()
        answer = site.read("notes")
        assert TOKEN not in answer and f"secret file that was {site.path}/token" in answer
    assert site.read("page") == PAGE

    site.stop()
    lab.customer.file(LIST).unlink()
    lab.customer.file(VALUES).unlink()
    site.start()
    assert site.read("notes") == TOKEN


def serve_by_default(site: Site, user: int = 0) -> None:
    """Starts the owner's Spry with no `--state`, on a host whose /var/lib and home are its own."""
    lab, sprys, owner = site.lab, site.deployment.sprys, site.lab.customer
    if not owner.file("/var/lib/is-the-tests").exists():
        owner.run("sh", "-c", "mount -t tmpfs -o mode=1777 disk /var/lib && touch /var/lib/is-the-tests")
    if user:
        owner.file(STATE).mkdir(exist_ok=True)
        for path in (STATE, IDENTITY):
            os.chown(owner.file(path), user, user)
    command = [
        *as_user(user),
        public(lab, SPRY),
        "serve",
        "--policy",
        site.deployment.policy,
        "--key",
        IDENTITY,
    ]
    places = {"HOME": "/var/lib/home", "XDG_STATE_HOME": "", "XDG_CONFIG_HOME": ""}
    sprys["customer"] = owner.spawn(*command, env=places)
    sprys["customer"].wait_for_output("ready")
    sprys["cdn"].stop()
    site.deployment.serve(lab.cdn)


@pytest.mark.parametrize(("user", "place"), [(0, "spry"), (ALICE, "home/.local/state/spry")])
def test_by_default_a_rename_is_known_after_a_reboot(lab: Lab, user: int, place: str) -> None:
    def reboot() -> None:
        site.stop()
        shutil.rmtree(lab.customer.file(STATE))
        serve_by_default(site, user)

    site = Site(lab)
    reboot()
    (site.directory / "token").rename(site.directory / "notes")
    reboot()
    assert "secret file that was" in site.read("notes") and site.read("page") == PAGE
    site.stop()
    lab.customer.file(f"/var/lib/{place}/spry.inodes").unlink()
    reboot()
    assert "holds a copy" in site.read("notes")
    site.stop()
    lab.customer.file(f"/var/lib/{place}/spry.values").unlink()
    reboot()
    assert site.read("notes") == TOKEN


def test_the_list_goes_to_disk_when_a_directory_is_first_forwarded(lab: Lab) -> None:
    site, owner = Site(lab), lab.customer
    whole = site.deployment.policy.read_text()
    site.stop()
    site.deployment.policy.write_text("".join(line for line in whole.splitlines(True) if "/**" not in line))
    serve_by_default(site)
    assert not owner.file("/var/lib/spry").exists()
    (site.directory / "token").rename(site.directory / "notes")
    site.deployment.policy.write_text(whole)
    assert "to be on disk; restart Spry" in owner.run(SPRY, "reload", check=False).stderr
    site.stop()
    serve_by_default(site)
    assert "secret file that was" in site.read("notes") and site.read("page") == PAGE
    assert owner.file("/var/lib/spry/spry.inodes").exists()


def test_a_secret_that_appears_just_before_the_stop_is_known_and_a_later_file_is_not(lab: Lab) -> None:
    site = Site(lab)
    (site.directory / "token2").write_text("the second token\n")
    site.stop()
    (site.directory / "token2").rename(site.directory / "notes")
    (site.directory / "token").unlink()
    (site.directory / "later").write_text(PAGE)
    site.start()
    assert "secret file that was" in site.read("notes") and site.read("later") == PAGE


def test_a_rename_is_known_when_the_device_has_another_number(lab: Lab) -> None:
    def mount(name: str) -> int:
        """Each overlay is a new device, with the same files."""
        (work := base / name).mkdir()
        options = f"lowerdir={base}/lower,upperdir={base}/upper,workdir={work}"
        owner.run("mount", "-t", "overlay", "-o", options, "site", owner.private)
        return owner.file(owner.private).stat().st_dev

    owner, base = lab.customer, lab.directory / "layers"
    for name in ("", "lower", "upper", "old"):
        (base / name).mkdir()
    first, site = mount("first"), Site(lab)
    site.stop()
    (site.directory / "token").rename(site.directory / "notes")
    owner.run("mount", "--bind", owner.private, base / "old")
    assert mount("second") != first
    site.start()
    assert "secret file that was" in site.read("notes") and site.read("page") == PAGE


def test_a_damaged_list_is_named_and_nothing_unlabelled_is_given_out(lab: Lab) -> None:
    site, stored = Site(lab), lab.customer.file(LIST)
    site.stop()
    stored.write_bytes(damaged := stored.read_bytes().replace(b"token", b"taken"))
    site.start()
    site.deployment.sprys["customer"].wait_for_output(f"{LIST}: it is damaged")
    assert f"{LIST}: it is damaged" in site.read("page") and str(LIST) in diagnosis(lab.customer)
    site.stop()
    assert stored.read_bytes() == damaged
    stored.unlink()
    site.start()
    assert site.read("page") == PAGE


def test_a_list_that_cannot_be_written_is_named_and_is_stored_later(lab: Lab) -> None:
    site = Site(lab)
    (obstacle := lab.customer.file(f"{LIST}.new")).mkdir()
    (site.directory / "token2").write_text("the second token\n")
    site.deployment.sprys["customer"].wait_for_output(f"cannot write the list of secret files, {LIST}")
    (site.directory / "token2").rename(site.directory / "notes")
    assert "secret file that was" in site.read("notes") and site.read("page") == PAGE
    assert str(LIST) in diagnosis(lab.customer)
    obstacle.rmdir()
    wait_until(lambda: b"token2" in lab.customer.file(LIST).read_bytes(), "the list")
