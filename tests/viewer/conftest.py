"""A browser tab, and ways to open traces in it."""

import pytest
from guest import SPIN, Trial
from playwright.sync_api import expect

from lab.viewer import chromium

PATIENCE = 60_000
expect.set_options(timeout=PATIENCE)

# Keeps in `window.written` all the text of the timeline's latest frame.
WATCHING = """
const { fillText, reset } = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.reset = function () {
    if (this.canvas.id == "canvas") window.written = [];
    reset.call(this);
};
CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
    if (this.canvas.id == "canvas") written.push(text);
    fillText.call(this, text, ...place);
};
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A tab in which nothing may go wrong."""
    page, errors = browser.new_page(viewport={"width": 1440, "height": 900}), []
    page.add_init_script(WATCHING)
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
