"""The shop in examples/private-script: nginx with an njs script, and a client for it."""

import re
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lab.deployment import Trace
from lab.hosts import Host, Lab, LabError, Word
from lab.keys import Key
from lab.leaks import Search
from lab.servers import EXAMPLES

PRIVATE_SCRIPT = EXAMPLES / "private-script"
SCRIPT = (PRIVATE_SCRIPT / "shop.js").read_text()
PAGE = "Hello from the CDN.\n"
COUPON = "kestrel-9f27c1d04be6"


def has_old_njs() -> bool:
    """Whether it is 0.7. With 0.8, nginx reads the script's heap as a request ends, in a second trip."""
    return b"ngx_js_retval" in Path("/usr/lib/nginx/modules/ngx_http_js_module.so").read_bytes()


def quoted(source: str, *parts: str) -> dict[str, bytes]:
    """Parts of a file, for a `Search`. The whole of it has words that every program has too."""
    if missing := [part for part in parts if part not in source]:
        raise ValueError(f"the example no longer has {missing}")
    return {part: part.encode() for part in parts}


def script_secrets() -> dict[str, bytes]:
    """A comment, names, a string, and the numbers both as written and as njs holds them."""
    numbers = re.findall(r"\d+\.\d+", SCRIPT)
    texts = quoted(SCRIPT, "markups are", "wholesaleCents", "markupFor", "unitCostCents", COUPON, *numbers)
    return texts | {f"the number {number}": struct.pack("<d", float(number)) for number in numbers}


class Shop:
    """nginx on a host, natively or `under` Spin. Its files must be in place, but for the certificate."""

    def __init__(
        self, lab: Lab, host: Host, configuration: str, under: Sequence[Word] = (), key: Key | None = None
    ) -> None:
        self.host = host
        self.directory = Path(tempfile.mkdtemp(prefix=f"{host.name}-shop-", dir=lab.directory))
        self.directory.chmod(0o755)
        (self.directory / "nginx.conf").write_text(configuration)
        if key:
            (self.directory / "tls.crt").write_text(key.certificate)
        self.process = host.spawn(
            *under, "nginx", "-p", self.directory, "-c", "nginx.conf", "-e", "stderr", name="nginx"
        )

    def ready(self) -> "Shop":
        self.process.wait_until(lambda: self.get("/") == (200, PAGE), "a first response")
        return self

    def get(self, target: str, *options: Word, scheme: str = "http") -> tuple[int, str]:
        """The status, which is 0 if there was no response, and the body."""
        curl: list[Word] = ["curl", "-qs", "--noproxy", "*", "--write-out", "%{http_code}", *options]
        if scheme == "https":
            curl += ["--cacert", self.directory / "tls.crt"]
        output = self.host.run(*curl, f"{scheme}://localhost{target}", check=False).stdout
        return int(output[-3:]), output[:-3]


def give(host: Host, name: str, text: str) -> None:
    """Writes a file that only this host has."""
    host.file(host.private / name).write_text(text)


def held_by(lab: Lab, host: Host, search: Search) -> set[str]:
    """What a search finds in a host's processes, and in the files that it can read."""
    return search.in_memory(host.pids()) | search.in_files(host.own_files() + lab.shared_files())


def names(findings: set[str]) -> set[str]:
    """Which secrets were found, in whatever form and place."""
    return {finding.split(" (")[0] for finding in findings}


def show_request(shop: Shop, trace: Trace, target: str, scheme: str = "http") -> None:
    with trace.recording() as moves:
        status, body = shop.get(target, scheme=scheme)
    print(
        f"\ncdn$ curl {scheme}://localhost{target}\n{body.strip() if status == 200 else status}", flush=True
    )
    for move in moves:
        print(f"{move.source:>8} -> {move.destination:<8} {move.bytes:>8,} bytes  {move.cause}")


def show_search(lab: Lab, what: str, secrets: dict[str, bytes], owner: Host) -> None:
    print(f"\nAny eight bytes of {what}, in memory")
    search = Search(secrets)
    for host in lab.hosts:
        found = bool(search.in_memory(host.pids()))
        print(f"{host.name:>8}: {'FOUND' if found else 'not found'}", flush=True)
        if found != (host is owner):
            raise LabError(f"{what} should be with {owner.name}, and nowhere else")
