"""The page that `spin view` serves, while its traces grow, shrink, or are replaced."""

import itertools
import random
import re
import threading
from contextlib import contextmanager

import pytest
from guest import SPIN
from playwright.sync_api import expect
from synthetic import Program
from viewing import HOME_TRACE, OWNERS_TRACE, phases, press, rows, serving, settle, table, text

CAUSES = ["openat /etc/key", "bytes of key", "read /etc/list", "bytes of list"]


@contextmanager
def following(page, *traces):
    with serving(*traces) as address:
        page.goto(address)
        yield
        page.goto("about:blank")


@contextmanager
def growing(trace):
    """Appends ever slower visits, with causes in turn, so that the tables' rows keep changing places."""
    program, done = Program(), threading.Event()

    def write():
        with trace.open("ab", buffering=0) as file:
            for turn in itertools.count():
                program.visit(turn * turn, turn + 1, cause=CAUSES[turn % len(CAUSES)])
                file.write(program.take())
                if done.wait(0.07):
                    return

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        done.set()
        writer.join(60)


def grows(page):
    expect(page.locator("#summary")).not_to_have_text(page.inner_text("#summary"))


def replace(path, content):
    """As rsync does."""
    (temporary := path.with_suffix(".new")).write_bytes(content)
    temporary.rename(path)


def test_the_served_page_follows_a_trace_that_grows_or_is_replaced(page, trial):
    whole, trace = HOME_TRACE.read_bytes(), trial.file("growing.jsonl", b"")
    within_a_line = whole.index(b"\n", whole.index(b'"migrate"')) + 30
    summary = page.locator("#summary")
    with following(page, trace), trace.open("ab", buffering=0) as file:
        expect(summary).to_contain_text("Waiting")
        file.write(whole[:within_a_line])
        expect(summary).to_contain_text("1 move ")
        press(page, "n")
        assert "No move back" in text(page, "#details")
        file.write(whole[within_a_line:])
        expect(summary).to_contain_text("14 moves")
        assert "running abroad" in phases(page)
        assert text(page, "#notices") == ""
        trial.native(SPIN, "--policy", trial.policy(), "--trace", trace, "--", "true")
        expect(summary).to_contain_text("1 process  ·  0 moves")
        assert text(page, "#notices") == ""


@pytest.mark.long
def test_every_click_counts_while_a_trace_grows(page, trial):
    def click(target, hold):
        """Returns the words that were under the pointer while its button was down."""
        box = target.bounding_box()
        point = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
        page.mouse.move(*point)
        page.mouse.down()
        words = page.evaluate("point => document.elementFromPoint(...point).textContent", point)
        page.wait_for_timeout(hold)
        page.mouse.up()
        settle(page)
        return words

    trace, chance = trial.file("growing.jsonl", b""), random.Random(1)
    with growing(trace), following(page, trace):
        expect(page.locator("#tabs")).to_contain_text("Causes 5")
        for turn in range(15):
            # The page asks for news twice a second, so the longest presses span an update.
            hold = 600 if turn == 0 else 40
            for name in ("Visits", "Causes"):
                click(page.locator("#tabs button", has_text=name), hold)
                assert page.inner_text("#tabs [aria-pressed=true]").startswith(name)
            before = page.locator("#filter").inner_text() if page.is_visible("#filter") else ""
            cause = click(page.locator("#table tbody td:nth-child(2)").nth(chance.randrange(5)), hold)
            if before == f"✕ Only {cause}":
                assert not page.is_visible("#filter")
                continue
            assert text(page, "#filter") == f"✕ Only {cause}"
            assert page.inner_text("#table tr:has([aria-pressed=true]) td:nth-child(2)") == cause
            assert re.search(rf"Cause\s+{cause}\n", text(page, "#details"))
        grows(page)


@pytest.mark.long
def test_selected_text_the_focus_and_the_view_outlast_updates(page, trial):
    trace = trial.file("growing.jsonl", b"")
    with growing(trace), following(page, trace):
        expect(page.locator("#tabs")).to_contain_text("Causes 5")
        table(page, "Causes")
        page.locator("#table tr", has_text=CAUSES[0]).get_by_role("button").click()
        chosen = text(page, "#details")
        for words in (page.locator("#table").get_by_text(CAUSES[1]), page.locator("#details dd").first):
            wanted = words.inner_text()
            words.select_text()
            for _ in range(2):
                grows(page)
            assert page.evaluate("getSelection().toString()") == wanted
        page.locator("#table tr", has_text=CAUSES[2]).get_by_role("button").focus()
        for _ in range(2):
            grows(page)
        assert CAUSES[2] in page.evaluate("document.activeElement.closest('tr').textContent")
        assert text(page, "#details") == chosen


@pytest.mark.long
def test_a_trace_that_is_renamed_over_or_deleted(page, trial):
    lines = HOME_TRACE.read_bytes().splitlines(keepends=True)
    trace, owners = trial.file("cdn.jsonl", b"".join(lines[:30])), trial.file("customer.jsonl", b"")
    summary, status, notices = (page.locator(f"#{name}") for name in ("summary", "following", "notices"))
    with following(page, trace, owners):
        expect(summary).to_contain_text("2 moves")
        press(page, "n")
        replace(trace, b"".join(lines))
        expect(summary).to_contain_text("14 moves")
        assert "first visit" in text(page, "#details")

        trace.unlink()
        expect(status).to_have_text("Following 1 of 2 traces")
        expect(notices).to_contain_text("cdn.jsonl is no longer followed: it has been deleted")
        replace(owners, OWNERS_TRACE.read_bytes())
        expect(summary).to_contain_text("158 events")
        owners.unlink()
        expect(status).to_have_text("Not following")
        assert len(rows(page)) == 7

        owners.touch()
        another = Program("redis")
        another.exit(1)
        replace(trace, another.take())
        expect(summary).to_contain_text("1 process  ·  0 moves")
        expect(status).to_have_text("Following")
        assert text(page, "h1") == "redis" and "cdn.jsonl" not in text(page, "#notices")


@pytest.mark.long
def test_a_served_trace_that_is_cut_short_says_so(page, trial):
    whole = HOME_TRACE.read_bytes()
    after_move = whole.index(b"\n", whole.index(b'"migrate"')) + 1
    trace = trial.file("cdn.jsonl", whole[: after_move + 30])
    summary, notices = page.locator("#summary"), page.locator("#notices")
    with following(page, trace), trace.open("ab", buffering=0) as file:
        expect(notices).to_contain_text("cut short: its last line is unfinished")
        expect(page.locator("#following")).to_contain_text("1 process idle, killed or cut short")
        file.write(whole[after_move + 30 :])
        expect(summary).to_contain_text("14 moves")
        assert text(page, "#notices") == ""
        file.truncate(after_move)
        expect(notices).to_contain_text("cut short: it has lost events")
        assert "1 move " in text(page, "#summary")
