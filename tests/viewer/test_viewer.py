"""`spin view`, in Chromium. The stored traces are of version 1, and must stay readable."""

import http.client
import re
from urllib.parse import urlsplit

import pytest
from guest import PEER, SPIN, build
from playwright.sync_api import expect
from synthetic import Program
from viewing import (
    HOME_TRACE,
    OWNERS_TRACE,
    drawn,
    events,
    phases,
    press,
    rewritten,
    rows,
    seconds,
    serving,
    table,
    text,
    written,
)

from lab import Key, Site
from lab.nginx import PAGE, POLICY
from lab.viewer import generate_trace


def test_two_hosts_traces_of_a_real_run_merge(lab, deploy, page, show):
    deployment = deploy(POLICY, trace=True)
    site = Site(lab, lab.cdn, Key(lab.customer, "P-256"), under=deployment.spin()).ready()
    assert [site.curl().stdout for _ in range(3)] == 3 * [PAGE]
    site.process.stop()
    show(deployment.trace.path, deployment.owners_trace(lab.customer).path)

    assert f"2 domains  ·  1 process  ·  {len(deployment.trace.moves())} moves" in text(page, "#summary")
    assert "cut short" not in text(page, "#notices")
    assert [row[:3] for row in table(page, "Releases")] == [["EVP_DigestSignFinal", "tls-key", "3"]]
    assert re.search(r"tls-key\s*up to [1-9]", text(page, "#labels"))
    assert set(drawn(page, "native", "tracked", "planting", "release", "abroad")) == {
        "native",
        "tracked",
        "planting",
        "release",
    }

    press(page, "n")
    assert re.search(r"first visit.*openat /run/customer/tls.key.*BIO_new_file", text(page, "#details"), re.S)
    assert "planting a twin" in phases(page)
    press(page, "n", "n")
    assert re.search(
        r"warm move.*bytes of tls-key.*EVP_DigestSignFinal.*ngx_ssl_handshake", text(page, "#details"), re.S
    )
    assert "0" not in phases(page).values()
    assert list(phases(page)) == [
        "departing cdn",
        "on the way out",
        "arriving at customer",
        "running abroad, native",
        "running abroad, tracked",
        "departing customer",
        "on the way back",
        "arriving at cdn",
    ]


def test_the_stored_trace_opens_offline_and_is_explained(page, show, trial):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    show(HOME_TRACE)
    assert "2 domains  ·  3 processes  ·  14 moves" in text(page, "#summary")
    assert ["customer → cdn", "write", "6"] in [row[:3] for row in table(page, "Causes")]
    assert [row[:3] for row in table(page, "Releases")] == [["EVP_DigestSignFinal", "tls-key", "6"]]
    assert drawn(page, "abroad")
    assert [urlsplit(url).scheme for url in requests] == ["file"]
    assert b"6 from customer to cdn, for write" in trial.native(SPIN, "explain", HOME_TRACE).stdout


def test_times_are_those_of_the_trace(page, show):
    out, back = [event for event in events(HOME_TRACE) if event["event"] == "migrate"][:2]
    show(HOME_TRACE)
    press(page, "n")
    shown = {name: seconds(time) for name, time in phases(page).items()}
    way = (back["time"] - out["time"] - back["abroad"]) / 2
    times = [out["departing"], out["planting"], way, back["abroad"], way, back["arriving"]]
    assert list(shown.values()) == pytest.approx(times, rel=0.01)


@pytest.mark.long
def test_an_owners_trace_opens_alone(page, show):
    show(OWNERS_TRACE)
    assert "2 processes  ·  14 moves" in text(page, "#summary")
    assert re.search(r"at home\s*unknown\s*abroad\s*[\d.]+ ms\s*moving\s*[\d.]+ ms", text(page, "#time"))
    assert [row[-1][0] for row in table(page, "Visits")] == 7 * ["≥"]
    press(page, "n")
    assert re.search(r"first visit.*running abroad, tracked.*Add cdn's trace", text(page, "#details"), re.S)


@pytest.mark.long
def test_the_owners_clocks_do_not_matter(page, show, trial):
    def seen(*traces):
        show(*traces)
        extent = text(page, "#range")
        press(page, "n", "n", "n", "n")
        return extent, text(page, "#details")

    def skew(event):
        return {"time": event["time"] + 4096} | ({"wall": event["wall"] - 3600} if "wall" in event else {})

    assert seen(HOME_TRACE, OWNERS_TRACE) == seen(rewritten(trial, OWNERS_TRACE, skew), HOME_TRACE)


def test_two_homes_with_the_same_pids_are_placed_by_their_wall_clocks(page, show, trial):
    def elsewhere(event):
        later = {"wall": event["wall"] + 100} if "wall" in event else {}
        return {"process": "other" + event["process"], "time": event["time"] - 5000} | later

    show(HOME_TRACE, rewritten(trial, HOME_TRACE, elsewhere))
    assert re.search(r"6 processes  ·  28 moves  ·  10\d s", text(page, "#summary"))
    assert re.search(
        r"/cdn.jsonl and .*changed-cdn.jsonl share no process.*unrelated", text(page, "#notices")
    )


@pytest.mark.long
def test_an_owners_trace_of_another_run_is_pointed_out(page, show, trial):
    another = rewritten(trial, OWNERS_TRACE, lambda event: {"process": "other" + event["process"]})
    show(HOME_TRACE, another)
    assert re.search(
        r"customer.jsonl has 2 processes missing from .*cdn.jsonl.*unrelated", text(page, "#notices")
    )
    show(OWNERS_TRACE, another)
    assert "share no process" in text(page, "#notices")


@pytest.mark.long
def test_a_trace_that_is_given_twice_counts_once(page, show, trial):
    def seen(*traces):
        show(*traces)
        return [
            text(page, "#details"),
            text(page, "#time"),
            *(table(page, name) for name in ("Visits", "Releases")),
        ]

    once = seen(HOME_TRACE, OWNERS_TRACE)
    assert (once[-1][0][2], text(page, "#notices")) == ("6", "")
    assert seen(HOME_TRACE, OWNERS_TRACE, OWNERS_TRACE, HOME_TRACE) == once
    assert re.fullmatch(
        r".*customer.jsonl repeats 65 events.*\n.*cdn.jsonl repeats 93 events.*", text(page, "#notices")
    )
    earlier = trial.file("earlier.jsonl", b"".join(HOME_TRACE.read_bytes().splitlines(keepends=True)[:30]))
    assert seen(earlier, HOME_TRACE, OWNERS_TRACE) == once
    assert re.fullmatch(r".*cdn.jsonl repeats 30 events.*", text(page, "#notices"))


@pytest.mark.long
def test_a_table_filters_the_timeline_from_the_keyboard(page, show):
    show(HOME_TRACE, OWNERS_TRACE)
    assert drawn(page, "release")
    table(page, "Causes")
    page.get_by_role("searchbox").fill("write")
    assert len(rows(page)) == 1
    press(page, *(1 + page.locator("#table th").count()) * ["Tab"], "Enter")
    assert text(page, "#filter") == "✕ Only write"
    assert not drawn(page, "release")
    seen = set()
    for _ in range(10):
        seen.add(text(page, "#details"))
        press(page, "n")
    assert len(seen) == 6
    assert all(re.match(r"customer → cdn.*Cause\s+write", details, re.S) for details in seen)
    press(page, "Escape", "Escape", "0")
    assert drawn(page, "release")
    assert text(page, "#details").startswith("What each domain received")


def test_a_search_that_matches_nothing_says_so(page, show):
    show(HOME_TRACE)
    page.get_by_role("searchbox").fill("kumquat")
    assert text(page, "#table") == "No row of this table matches “kumquat”."
    page.get_by_role("searchbox").fill("OPENAT")
    assert [row[0] for row in rows(page)] == ["first"]


@pytest.mark.long
def test_zooming_panning_and_picking(page, show):
    show(HOME_TRACE)
    whole, point = text(page, "#range"), drawn(page, "release")["release"]
    page.mouse.click(*point)
    assert text(page, "#details").startswith("Release from tls-key")
    press(page, "+")
    assert text(page, "#range") != whole
    press(page, "-")
    assert text(page, "#range") == whole

    press(page, "z")
    visit, (x, y) = text(page, "#range"), drawn(page, "abroad")["abroad"]
    page.mouse.click(x, y - 5)
    assert text(page, "#details").startswith("cdn → customer")
    page.mouse.down()
    page.mouse.move(x - 40, y, steps=2)
    page.mouse.up()
    assert drawn(page, "abroad")["abroad"][0] != x
    assert text(page, "#range") == visit
    page.mouse.wheel(0, -200)
    expect(page.locator("#range")).not_to_have_text(visit)


@pytest.mark.long
def test_ping_pong_and_refusals_are_pointed_out(page, show, trial):
    path = trial.secret("key", PEER, bytes(range(32)))
    trial.spin("on-demand", build("traced"), "bounce", path)
    show(trial.directory / "trace.jsonl")
    assert "Ping-pong" in text(page, "#notices")
    assert drawn(page, "pingpong", "refusal").keys() == {"pingpong", "refusal"}
    (refusal,) = table(page, "Refusals")
    assert (refusal[0], 'secret "key"' in refusal[2]) == ("Refused write", True)
    page.get_by_role("button", name="Show").click()
    assert text(page, "#filter") == f"✕ Only ping-pong, cdn ⇄ {PEER}"
    assert re.search(rf"cdn ⇄ {PEER}\s+bytes of key.*\s+access", text(page, "#table"))


def test_a_damaged_trace_opens_and_says_so(page, show, trial):
    whole = HOME_TRACE.read_bytes()
    after_move = whole.index(b"\n", whole.index(b'"migrate"')) + 1
    for content, notice in [
        (whole[: after_move + 30], "its last line is unfinished"),
        (whole[:after_move], "no end for 1 process"),
        (whole[:after_move] + b'{"event":"full"}\n', "the largest size"),
        (
            whole[:after_move] + b"{\n" + b"x" * 200_000 + b"\n" + whole[after_move:],
            "2 lines that cannot be shown",
        ),
    ]:
        show(trial.file("damaged.jsonl", content))
        assert notice in text(page, "#notices")
        press(page, "n")
        assert "openat" in text(page, "#details")


def test_names_stay_text(page, show, trial):
    markup = "</script><!--<img src=x onerror=alert(1)>@@data@@"

    def mark_up(event):
        words = {name: markup for name in ("cause", "function", "instruction") if name in event}
        secrets = {markup: {"bytes": 1, "pages": 1}} if event["event"] == "labels" else [markup]
        return words | {"program": "<b>x\u202e", "frames": [markup], "secrets": secrets}

    show(rewritten(trial, HOME_TRACE, mark_up))
    press(page, "n")
    assert text(page, "h1") == "<b>x\\u{202e}"
    table(page, "Causes")
    assert [text(page, part).count(markup) for part in ("#details", "#labels", "#table")] == [3, 1, 2]
    assert page.locator("img").count() == 0


@pytest.mark.long
def test_light_and_dark(page, show):
    def colours():
        assert drawn(page, "native", "tracked").keys() == {"native", "tracked"}
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    show(HOME_TRACE)
    light = colours()
    page.get_by_role("button", name="Light or dark").click()
    dark = colours()
    assert dark != light
    page.reload()
    page.wait_for_selector("#tabs button")
    assert colours() == dark
    page.get_by_role("button", name="Light or dark").click()
    assert colours() == light
    page.emulate_media(color_scheme="dark")
    page.reload()
    page.wait_for_selector("#tabs button")
    assert colours() == dark


@pytest.mark.long
def test_the_page_opens_on_lanes_that_move_and_names_their_domains_whole(page, show, trial):
    peer = "keys.eu-west.a-customer-with-quite-a-long-name.example"
    idle, mover = [Program("sleep", pid) for pid in range(30)], Program(at=1)
    mover.visit(2, 1, peer)
    show(trial.file("idle.jsonl", b"".join(program.take() for program in [*idle, mover])))
    assert written(page)[:3] == ["cdn", "nginx", "pid 100"]
    assert peer in "".join(written(page))
    assert drawn(page, "abroad")


@pytest.mark.long
def test_a_narrow_window_keeps_in_view_what_a_click_changes(page, show):
    page.set_viewport_size({"width": 800, "height": 600})
    show(HOME_TRACE, OWNERS_TRACE)
    for name in ("Visits", "Causes"):
        table(page, name)
        page.locator("#table tbody tr").last.click()
        expect(page.locator("#details h2")).to_contain_text("→")
        for part in ("#timeline", "#details h2", "#details dl", "#table [aria-pressed=true]"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 800


@pytest.mark.long
def test_terms_and_marks_are_explained_where_they_appear(page, show):
    show(HOME_TRACE)
    press(page, "n")
    for place, word, meaning in [
        (".legend", "tracked", "follows every instruction"),
        (".legend", "many moves", "grey ribbon"),
        (".phases", "planting a twin", "restoring it"),
        ("#details p", "twin", "copy of a process"),
        ("#table", "Took", "How long home waited"),
    ]:
        page.locator(place).get_by_text(word, exact=True).hover()
        expect(page.get_by_role("tooltip")).to_contain_text(meaning)
        expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)
    for entry in page.locator(".legend li:visible").all():
        entry.focus()
        assert page.get_by_role("tooltip").is_visible() and len(page.inner_text("#tip")) > 40


@pytest.mark.long
def test_a_million_events_open(page, show, tmp_path):
    trace = tmp_path / "large.jsonl"
    moves = generate_trace(trace, 1_000_000)
    show(trace)
    trace.unlink()
    assert f"{moves:,} moves" in text(page, "#summary")
    assert text(page, "#notices") == ""
    press(page, "p")
    assert re.match(r"Release from tls-key.*at 199\.999", text(page, "#details"), re.S)
    assert drawn(page, "abroad", "tracked").keys() == {"abroad", "tracked"}


def test_the_server_needs_its_token_and_its_own_host_name():
    with serving(HOME_TRACE) as address:
        url = urlsplit(address)

        def get(path, host=url.netloc):
            connection = http.client.HTTPConnection(url.hostname, url.port, timeout=60)
            connection.request("GET", path, headers={"Host": host})
            with connection.getresponse() as response:
                assert response.getheader("Access-Control-Allow-Origin") is None
                return response.status, b"tls-key" in response.read()

        assert url.hostname == "127.0.0.1"
        assert get(f"{url.path}0") == get(f"{url.path}0", "localhost:8000") == (200, True)
        for path in ["/", "/0", "//0", f"{url.path[:-2]}/0", f"/{32 * '0'}/0"]:
            assert get(path) == (403, False)
        for host in ["example.test", "localhost.example.test", ""]:
            assert get(f"{url.path}0", host) == (403, False)


def test_bad_input_gets_a_clear_message(trial):
    def view(content, output="page.html"):
        outcome = trial.native(SPIN, "view", trial.file("given", content), "-o", output)
        assert (outcome.status, list(trial.cwd.iterdir())) == (125, [])
        return outcome

    assert view(b"").reports("given has no events", "spin --trace")
    assert view(b'{"event":"start","version":2}\n').reports("version 2, not 1")
    mistaken = view(b"hunter2-hunter2\n")
    assert mistaken.reports("given:1: not the start of a trace")
    assert b"hunter2" not in mistaken.stderr
    assert view(HOME_TRACE.read_bytes(), trial.directory / "given").reports("is one of the traces")
    assert view(HOME_TRACE.read_bytes(), "absent/page.html").reports("cannot write the page")
    assert trial.native(SPIN, "view", "absent").reports("cannot read the trace absent")
    assert trial.native(SPIN, "view", "/dev/stdin").reports("cannot follow", "-o")


def test_nothing_but_a_page_is_overwritten(trial):
    for content in (HOME_TRACE.read_bytes(), b"<!doctype html>\n<title>My site</title>\n", b"x"):
        precious = trial.file("cdn.jsonl", content)
        outcome = trial.native(SPIN, "view", "-o", precious, OWNERS_TRACE)
        assert outcome.status == 125 and outcome.reports(
            "cdn.jsonl exists, and is not a page", "another file"
        )
        assert precious.read_bytes() == content
    html = trial.file("page.html", b"")
    for trace in (HOME_TRACE, OWNERS_TRACE):
        assert trial.native(SPIN, "view", "-o", html, trace).status == 0
        assert trace.name in html.read_text()
    assert trial.native(SPIN, "view", "-o", "/dev/stdout", HOME_TRACE).stdout.startswith(b"<!doctype html>")
