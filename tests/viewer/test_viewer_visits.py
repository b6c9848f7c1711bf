"""What the viewer says of visits: their kinds, their times, their failures and what they carried."""

import re

import pytest
from guest import PEER, build
from synthetic import Program
from viewing import HOME_TRACE, drawn, events, phases, press, rows, seconds, table, text, written

from lab import Key, Site
from lab.nginx import CALLS, PAGE


@pytest.fixture
def show_run(show, trial):
    return lambda *programs: show(trial.file("run.jsonl", b"".join(program.take() for program in programs)))


def sort(page, column):
    page.locator("#table th").get_by_role("button", name=column).click()
    return rows(page)


def shares(page):
    return dict(re.findall(r"(at home|abroad|moving|failed visits)\s*(.*?) \(", text(page, "#time")))


@pytest.mark.long
def test_a_visit_that_overstays_shows_how_long_it_took(page, show, trial):
    trial.domains[PEER] = {"twins": {"stay": "300ms"}}
    outcome = trial.spin("on-demand", build("traced"), "dwell", trial.secret("key", PEER, bytes(32)))
    out, stop = outcome.events("migrate")[-1], outcome.events("stop")[0]
    waited = stop["time"] - out["time"]
    assert out["to"] == PEER and waited > 0.3
    show(trial.directory / "trace.jsonl")
    assert seconds(shares(page)["failed visits"]) == pytest.approx(waited, rel=0.01)
    page.get_by_role("searchbox").fill("failed")
    (row,) = rows(page)
    assert seconds(row[-1]) == pytest.approx(waited + out["departing"] + out.get("planting", 0), rel=0.01)
    page.click("#table tbody tr")
    assert re.search(r"Failed\s.*stayed over 300ms", text(page, "#details"))
    assert seconds(phases(page)["waiting in vain"]) == pytest.approx(waited, rel=0.01)
    assert drawn(page, "failed")


@pytest.mark.long
def test_the_wait_for_a_lost_visit_is_not_time_at_home(page, show_run):
    """Home's next `run` line spans the wait, whether it then tries again or the call fails."""
    nginx = Program()
    nginx.run(0, 10)
    nginx.leave(10)
    nginx.run(10, 110)
    nginx.leave(110)
    nginx.add("fault", 310, call="sign", peer="customer", reason="customer is down")
    nginx.run(110, 330)
    nginx.exit(330)
    show_run(nginx)
    assert shares(page) == {"at home": "30 ms", "abroad": "0", "moving": "0", "failed visits": "300 ms"}
    assert [(row[2], row[-1]) for row in rows(page)] == [
        ("failed: bytes of key", f"{n} ms") for n in (200, 100)
    ]
    assert {row[2] for row in table(page, "Refusals")} == {"customer is down", "it was lost, and tried again"}


def test_each_move_is_credited_to_the_program_that_made_it(page, show, trial):
    pinned = trial.file("pinned/poem", b"Tyger\n")
    trial.rule(path=pinned, owner=PEER, access="migrate")
    outcome = trial.spin("on-demand", "sh", "-c", f"read line <{pinned}; exec cat {pinned}")
    assert outcome.stdout == b"Tyger\n"
    programs = {start["process"]: start["program"].split("/")[-1] for start in outcome.events("start")}
    visitors = [programs[move["process"]] for move in outcome.events("migrate") if move["to"] == PEER]
    assert (visitors[0], visitors[-1]) == ("sh", "cat")
    show(trial.directory / "trace.jsonl")
    assert text(page, "h1") == "sh → cat"
    assert {"sh → cat", "sh", "cat"} <= set(written(page))
    assert re.findall(r"1 checkpoint of (\w+)", text(page, "#details")) == ["sh", "cat"]
    assert [row[3].split()[0] for row in reversed(sort(page, "At"))] == visitors
    press(page, "n")
    assert "sh, pid" in text(page, "#details")
    page.click("#table tbody tr")
    assert "cat, pid" in text(page, "#details")


@pytest.mark.long
def test_the_slowest_of_many_visits_is_the_first_row(page, show_run):
    nginx = Program()
    for turn in range(1500):
        nginx.visit(30 * turn, 23 if turn == 777 else 1 + turn % 100 / 100)
    for turn in range(10):
        nginx.call(45_000 + 20 * turn, 10 - turn, "partner")
    show_run(nginx)
    slowest = ["process", "customer", "bytes of key", "nginx 100", "23.310 s", "4 KiB", "17.3 ms", "23 ms"]
    assert rows(page)[0] == slowest
    page.click("#table tbody tr")
    assert re.search(r"at 23.310.*This visit\s+23 ms", text(page, "#details"), re.S)
    assert text(page, "#range").startswith("50.6 ms of")

    assert sort(page, "Took")[0][-1] == "1 ms"
    assert [row[0] for row in sort(page, "Kind")[:11]] == 10 * ["call"] + ["process"]
    assert sort(page, "At")[0][4] == "45.180 s"
    assert table(page, "Latency") == [
        ["customer", "process", "1,500", "0", "1.49 ms", "1.9 ms", "1.99 ms", "23 ms"],
        ["partner", "call", "10", "0", "5 ms", "9 ms", "10 ms", "10 ms"],
    ]


def test_calls_overlap_end_in_any_order_and_are_told_from_process_visits(page, show_run):
    nginx = Program()
    nginx.run(0, 100)
    nginx.call(10, 50)
    nginx.call(20, 9)
    nginx.call(25, 20, failed="customer has revoked the key")
    nginx.visit(100, 8)
    nginx.run(108, 150)
    nginx.call(120, None)
    nginx.exit(150)
    show_run(nginx)
    assert "2 moves  ·  4 call visits" in text(page, "#summary")
    assert text(page, "#notices") == ""
    assert shares(page) == {"at home": "142 ms", "abroad": "6 ms", "moving": "2 ms"}
    assert [(row[0], row[2], row[-1]) for row in rows(page)] == [
        ("call", "sign with tls-key", "50 ms"),
        ("call", "unfinished: sign with tls-key", "≥ 30 ms"),
        ("call", "failed: sign with tls-key", "20 ms"),
        ("call", "sign with tls-key", "9 ms"),
        ("process", "bytes of key", "8 ms"),
    ]
    assert {"call visits", "process visits"} <= set(written(page))

    # Three calls are in flight at 27 ms, one under another, and each can be picked.
    box, (_, y) = page.locator("#surface").bounding_box(), drawn(page, "failed")["failed"]
    seen = []
    for above in (26, 13, 0):
        page.mouse.click(box["x"] + box["width"] * 27 / 150, y - above)
        seen.append(text(page, "#details"))
    assert [re.findall(r"This visit\s+(.*)", details)[0] for details in seen] == ["50 ms", "9 ms", "20 ms"]
    facts = r"call visit.*sign\s+Secret\s+tls-key\s+Key\s+5e1f0c9a\s+Request\s+64 B\s+Reply\s+256 B"
    assert re.search(facts + r".*with 1 more.*working at customer\s+1 ms.*RSA_private_encrypt", seen[1], re.S)
    assert re.search(r"Failed\s+customer has revoked the key.*with 2 more", seen[2], re.S)
    assert [row[0] for row in table(page, "Refusals")] == ["Call to customer failed"]

    table(page, "Releases")
    page.click("#table tbody tr")
    assert re.search(r"Release from tls-key.*sign with tls-key, 9 ms", text(page, "#details"), re.S)


@pytest.mark.long
def test_each_domain_has_the_total_that_it_received(page, show, show_run):
    nginx = Program()
    nginx.visit(10, 1, planting=1e-3)
    nginx.visit(20, 1)
    for turn in range(3):
        nginx.call(30 + turn, 5, "partner", failed="" if turn else "no link")
    show_run(nginx)
    totals = [" ".join(total.split()) for total in page.locator("#details h3:has(.total)").all_inner_texts()]
    assert totals == ["customer 8 KiB and 1 checkpoint", "partner 192 B", "cdn 4.5 KiB"]
    assert table(page, "Received") == [
        ["cdn", "deltas of nginx's memory", "2", "4 KiB"],
        ["cdn", "replies from partner", "2", "512 B"],
        ["cdn", "releases from tls-key", "2", "512 B"],
        ["customer", "checkpoints of nginx's memory", "1", "–"],
        ["customer", "deltas of nginx's memory", "2", "8 KiB"],
        ["partner", "requests to sign with tls-key", "3", "192 B"],
    ]

    show(HOME_TRACE)
    sent = sum(event["bytes"] for event in events(HOME_TRACE) if event.get("to") == "customer")
    assert re.search(rf"customer\s+{sent / 1024:.0f} KiB and 2 checkpoints", text(page, "#details"))


def test_the_calls_of_a_real_run(lab, deploy, page, show):
    deployment = deploy(CALLS)
    site = Site(lab, lab.cdn, Key(lab.customer, "RSA-2048"), under=deployment.spin()).ready()
    assert [site.curl().stdout for _ in range(3)] == 3 * [PAGE]
    deployment.sprys["customer"].stop()
    assert site.curl().returncode != 0
    site.process.stop()
    moves = [event for event in deployment.trace.events() if event["event"] == "migrate"]
    requests, replies = moves[::2], moves[1::2]
    show(deployment.trace.path)

    assert "1 process  ·  4 call visits" in text(page, "#summary")
    assert text(page, "#notices") == ""
    number, unit = re.search(r"customer\s+([\d.]+) (B|KiB)", text(page, "#details")).groups()
    sent = sum(request["bytes"] for request in requests)
    assert int(number) == sent if unit == "B" else float(number) == pytest.approx(sent / 1024, abs=0.05)
    waits = [reply["time"] - request["time"] for request, reply in zip(requests, replies, strict=True)]
    assert [seconds(row[-1]) for row in rows(page)] == pytest.approx(sorted(waits, reverse=True), rel=0.01)
    assert [row[:4] for row in table(page, "Latency")] == [["customer", "call", "4", "1"]]
    assert [row[1:] for row in table(page, "Releases")] == [["tls-key", "3", "768 B"]]
    assert [row[-1] for row in table(page, "Refusals")] == ["1"]
    press(page, "n")
    facts = rf"call visit.*sign.*tls-key.*{requests[0]['key']}.*Reply\s+256 B.*ngx_ssl_handshake"
    assert re.search(facts, text(page, "#details"), re.S)
