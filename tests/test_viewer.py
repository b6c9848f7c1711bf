"""`spin view`, in Chromium. tests/traces has a stored run of keyless nginx, which must stay readable."""

import http.client
import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from guest import PEER, SPIN, Trial, build
from playwright.sync_api import expect

from lab import Key, Site
from lab.nginx import PAGE, POLICY
from lab.viewer import chromium, generate_trace

HOME_TRACE, OWNERS_TRACE = (Path(__file__).parent / f"traces/{name}.jsonl" for name in ("cdn", "customer"))
PATIENCE = 60_000
expect.set_options(timeout=PATIENCE)

# For each of the style sheet's colours, a point of the timeline that has it.
PIXELS = """names => {
    const canvas = document.querySelector("#canvas"), box = canvas.getBoundingClientRect();
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return Object.fromEntries(names.map(name => {
        const probe = document.body.appendChild(document.createElement("i"));
        probe.style.color = `var(--${name})`;
        const rgb = getComputedStyle(probe).color.match(/\\d+/g), found = [];
        probe.remove();
        for (let at = 0; at < data.length; at += 4)
            if (data[at + 3] == 255 && rgb.every((part, n) => data[at + n] == part)) found.push(at / 4);
        const median = numbers => numbers.sort((a, b) => a - b)[numbers.length >> 1];
        const x = median(found.map(at => at % canvas.width));
        const y = median(found.filter(at => at % canvas.width == x)) / canvas.width;
        return [name, found.length ? [box.x + x, box.y + y] : null];
    }));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A tab in which nothing may go wrong."""
    page, errors = browser.new_page(viewport={"width": 1440, "height": 900}), []
    page.set_default_timeout(PATIENCE)
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path, timeout=300)


@pytest.fixture
def show(page, trial):
    def show(*traces):
        html = trial.directory / "trace.html"
        outcome = trial.native(SPIN, "view", *traces, "-o", html)
        assert outcome.behaviour == (0, b"", [])
        page.goto(html.as_uri())
        page.wait_for_selector("#tabs button")

    return show


def settle(page):
    page.evaluate("new Promise(requestAnimationFrame)")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settle(page)


def text(page, selector):
    settle(page)
    return page.inner_text(selector)


def table(page, name):
    page.get_by_role("button", name=name).first.click()
    return [row.split("\t") for row in page.locator("#table tbody tr").all_inner_texts()]


def drawn(page, *colours):
    """Those of the colours that the timeline has, and a point of each."""
    settle(page)
    return {name: point for name, point in page.evaluate(PIXELS, list(colours)).items() if point}


def phases(page):
    settle(page)
    names, times = (page.locator(f".phases {cells}").all_inner_texts() for cells in ("th", ".number"))
    return dict(zip(names, times, strict=True))


def events(trace):
    return [json.loads(line) for line in trace.read_text().splitlines()]


def rewritten(trial, trace, change):
    lines = (json.dumps(event | change(event)) + "\n" for event in events(trace))
    return trial.file(f"changed-{trace.name}", "".join(lines).encode())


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
    units = {"µs": 1e-6, "ms": 1e-3, "s": 1}
    shown = {name: float(time.split()[0]) * units[time.split()[1]] for name, time in phases(page).items()}
    way = (back["time"] - out["time"] - back["abroad"]) / 2
    times = [out["departing"], out["planting"], way, back["abroad"], way, back["arriving"]]
    assert list(shown.values()) == pytest.approx(times, rel=0.01)


def test_an_owners_trace_opens_alone(page, show):
    show(OWNERS_TRACE)
    assert "2 processes  ·  14 moves" in text(page, "#summary")
    press(page, "n")
    assert re.search(r"first visit.*running abroad, tracked.*Add cdn's trace", text(page, "#details"), re.S)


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


def test_a_table_filters_the_timeline_from_the_keyboard(page, show):
    show(HOME_TRACE, OWNERS_TRACE)
    assert drawn(page, "release")
    page.get_by_role("searchbox").fill("write")
    page.keyboard.press("Tab")
    press(page, "Enter")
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
    assert text(page, "#details").startswith("Nothing selected")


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
    assert [text(page, part).count(markup) for part in ("#details", "#labels", "#table")] == [3, 1, 2]
    assert page.locator("img").count() == 0


def test_light_and_dark(page, show):
    def colours():
        assert drawn(page, "native", "tracked").keys() == {"native", "tracked"}
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    show(HOME_TRACE)
    light = colours()
    page.get_by_role("button", name="Light or dark").click()
    dark = colours()
    assert dark != light
    page.emulate_media(color_scheme="dark")
    page.reload()
    page.wait_for_selector("#tabs button")
    assert colours() == dark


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


@contextmanager
def serving(trace):
    with subprocess.Popen([SPIN, "view", trace], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def test_the_served_page_follows_a_trace_that_grows_or_is_replaced(page, trial):
    whole, trace = HOME_TRACE.read_bytes(), trial.file("growing.jsonl", b"")
    within_a_line = whole.index(b"\n", whole.index(b'"migrate"')) + 30
    summary = page.locator("#summary")
    with serving(trace) as address, trace.open("ab", buffering=0) as file:
        page.goto(address)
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
        page.goto("about:blank")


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
