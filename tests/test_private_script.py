"""Debian's nginx runs an njs script that exists only on the customer's host. Only its responses leave."""

import os
import signal

import pytest

from lab import Search
from lab.deployment import CAPTURE, STATE
from lab.scripts import (
    COUPON,
    PAGE,
    PRIVATE_SCRIPT,
    SCRIPT,
    Shop,
    give,
    has_old_njs,
    held_by,
    names,
    script_secrets,
)

POLICY = (PRIVATE_SCRIPT / "policy.yaml").read_text()
CONFIGURATION = (PRIVATE_SCRIPT / "nginx.conf").read_text()
ONE_TRIP = ["customer", "cdn"]
TEAPOT = (200, "One teapot is 2974 cents.\n")


@pytest.fixture
def serve(lab, deploy):
    """Starts nginx under Spin on the CDN, and gives it with its trace."""

    def serve(script=SCRIPT, configuration=CONFIGURATION, policy=POLICY):
        give(lab.customer, "shop.js", script)
        deployment = deploy(policy, capture=True)
        return Shop(lab, lab.cdn, configuration, deployment.spin()).ready(), deployment.trace

    return serve


def at_the_cdn(lab, search):
    """Its files include every message that its Spry received, decrypted."""
    assert lab.cdn.file(CAPTURE) in lab.cdn.own_files()
    return held_by(lab, lab.cdn, search)


@pytest.mark.parametrize("master", ["off", "on"])
def test_a_request_makes_one_trip_and_only_the_response_leaves(lab, serve, master):
    shop, trace = serve(configuration=CONFIGURATION.replace("master_process off", f"master_process {master}"))
    native = Shop(lab, lab.customer, CONFIGURATION).ready()
    assert shop.get("/quote?item=teapot") == TEAPOT and shop.get("/") == (200, PAGE)
    for query in ["item=teapot", "item=samovar", "item=samovar&coupon=guess", "item=kettle", ""] * 2:
        with trace.recording() as moves:
            assert shop.get(f"/quote?{query}") == native.get(f"/quote?{query}")
            assert shop.get("/") == (200, PAGE)
        assert [move.destination for move in moves] == ONE_TRIP * (1 if has_old_njs() else 2)

    secrets = script_secrets()
    search = Search(secrets)
    assert not at_the_cdn(lab, search)
    in_twin = names(search.in_memory(lab.customer.twins()))
    assert in_twin >= {COUPON, "markupFor", "the number 1.6180339"}
    assert in_twin | names(search.in_bytes(SCRIPT.encode())) == set(secrets)
    assert Search({"response": b"is 2974 cents"}).in_files([lab.cdn.file(CAPTURE)])

    # A request is public, and so this one comes after the search.
    assert shop.get(f"/quote?item=teapot&coupon={COUPON}") == (200, "One teapot is 2090 cents.\n")
    assert "spin: " not in shop.process.output()


def test_without_the_release_there_is_no_response(lab, serve):
    shop, _ = serve(
        policy=POLICY.replace("release: [njs/response]", "branches: public\n    addresses: public")
    )
    assert shop.get("/quote?item=teapot") == (0, "")
    assert 'it would let out bytes of secret "script"' in shop.process.output()
    assert shop.get("/") == (200, PAGE)
    assert not at_the_cdn(lab, Search(script_secrets() | {"response": b"is 2974 cents"}))


def test_logs_errors_and_headers_are_not_released(lab, serve):
    slips = ["r.error(partnerCoupon)", "throw Error(partnerCoupon)", "r.headersOut.Coupon = partnerCoupon"]
    branches = "".join(f"if (r.args.slip == {number}) {{ {slip}; }}" for number, slip in enumerate(slips))
    shop, trace = serve(SCRIPT.replace("quote(r) {", "quote(r) {" + branches))
    for number in range(len(slips)):
        before = len(trace.events())
        assert COUPON not in shop.get(f"/quote?slip={number}", "--include")[1]
        assert any(event["event"] == "refuse" for event in trace.events()[before:])
        assert shop.get("/quote?item=teapot") == TEAPOT
    assert not at_the_cdn(lab, Search(script_secrets()))


def test_what_passes_through_a_table_stays_with_the_customer(lab, serve):
    texts = {"base64": "vicuna-31d7f0c2a9b4", "hex": "guanaco-6e58b2d4f1c7", "utf8": "alpaca-94a0c3e7b6d2"}
    lines = [f"const {form} = Buffer.from('{text}').toString('{form}');\n" for form, text in texts.items()]
    logs = "".join(f"if (r.args.log) r.error({form});" for form in texts)
    shop, _ = serve("".join(lines) + SCRIPT.replace("quote(r) {", "quote(r) {" + logs))
    assert shop.get("/quote?item=teapot") == shop.get("/quote?item=teapot&log=1") == TEAPOT
    search = Search({form: text.encode() for form, text in texts.items()})
    assert names(search.in_memory(lab.customer.twins())) == set(texts)
    assert not at_the_cdn(lab, search)


@pytest.mark.long
def test_a_script_of_the_cdns_can_be_loaded_beside_it(lab, serve):
    """It is read at home, into a heap that is with the customer by then."""
    give(lab.cdn, "tax.js", 'export default { rate: () => "20%" };')
    directives = "js_import tax from /run/cdn/tax.js; js_set $tax tax.rate; js_set"
    configuration = CONFIGURATION.replace("js_set", directives).replace("200 $quote", "200 $tax$quote")
    assert serve(configuration=configuration)[0].get("/quote?item=teapot") == (200, "20%" + TEAPOT[1])


@pytest.mark.long
def test_the_customer_gets_only_the_variable_that_its_script_reads(lab, deploy):
    values = {"ASKED": "okapi-5d1c07e9b3a8f264", "TOKEN": "gerenuk-b82f64a0d7c3e195"}
    give(lab.customer, "shop.js", "export default { quote: () => process.env.ASKED.toUpperCase() };")
    deployment = deploy(POLICY, capture=True)
    under = ["env", *(f"{name}={value}" for name, value in values.items()), *deployment.spin()]
    # njs 0.8 has only the variables that nginx is told to keep.
    configuration = CONFIGURATION if has_old_njs() else f"env ASKED;\n{CONFIGURATION}"
    shop = Shop(lab, lab.cdn, configuration, under).ready()
    search = Search({name: value.encode() for name, value in values.items()})
    assert shop.get("/quote") == (200, values["ASKED"].upper())
    assert names(search.in_files([lab.customer.file(CAPTURE)])) == {"ASKED"}
    # A trip home for it would show the script's frames.
    causes = [move.cause for move in deployment.trace.moves()]
    assert causes[-2:] == ["the heap of njs/response", "writev"]


@pytest.mark.long
@pytest.mark.parametrize("event", ["nothing", "loss"])
def test_a_reload_brings_a_new_script(lab, serve, event):
    shop, _ = serve(configuration=CONFIGURATION.replace("master_process off", "master_process on"))
    assert shop.get("/quote?item=teapot") == TEAPOT
    give(lab.customer, "shop.js", 'export default { quote: () => "Closed." };')
    if event == "loss":
        for snapshot in lab.customer.file(STATE).glob("spry.vault/*/*"):
            snapshot.unlink()
        for twin in lab.customer.twins():
            os.kill(twin, signal.SIGKILL)
    os.kill(shop.process.pid, signal.SIGHUP)
    if event == "loss" and not has_old_njs():  # nginx reads the old script's heap to free it.
        assert shop.process.wait() == 125 and "restart the program" in shop.process.output()
        return
    shop.process.wait_until(lambda: shop.get("/quote?item=teapot") == (200, "Closed."), "the new script")


def test_a_variable_in_a_header_of_the_response_is_released_too(serve):
    """As the summary's `why` states."""
    script = SCRIPT.replace("export default {", "export default { coupon: () => partnerCoupon,")
    configuration = CONFIGURATION.replace("server {", "js_set $c shop.coupon; server { add_header C $c;")
    shop, _ = serve(
        script, configuration.replace('{ return 200 "Hello', '{ add_header C 0; return 200 "Hello')
    )
    assert f"C: {COUPON}" in shop.get("/quote?item=teapot", "--include")[1]


def test_a_script_uses_files_logs_and_shared_memory_without_leaving(lab, serve):
    give(lab.cdn, "motto", "Tea for two")
    script = """function quote(r) {
        r.error(r.uri);
        const motto = require("fs").readFileSync(r.args.file);
        return [motto, r.variables.connections_active > 0, new Date(0).getFullYear()].join();
    }
    export default { quote };"""
    shop, trace = serve(script, CONFIGURATION.replace("master_process off", "master_process on"))
    with trace.recording() as moves:
        assert shop.get("/quote?file=/run/cdn/motto") == (200, "Tea for two,true,1970"), shop.process.output()
    assert [move.destination for move in moves] == ONE_TRIP * (1 if has_old_njs() else 2)
    errands = {event["call"] for event in trace.events() if event["event"] == "errand"}
    assert errands >= {"openat", "read", "write", "shared memory"}
    assert "js: /quote" in shop.process.output() and "spin: " not in shop.process.output()
