"""An owner's Spry gives out no private key that is compressed, and gives out clean archives as they are."""

import base64
import gzip
import io
import lzma
import os
import random
import signal
import struct
import subprocess
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import pytest
from guest import HOME, PEER, TIMEOUT, Trial
from test_access import PYTHON
from test_resources import ON_DEMAND
from test_stray_keys import FILLER, PRELUDE, READERS, change, key, refused_unless_exposed, trial

from lab import Deployment, Key, Lab, policy, wait_until
from lab.deployment import CAPTURE
from lab.hosts import status

__all__ = ["key", "trial"]

Packer = Callable[[bytes], bytes]


def tool(*command: str) -> Packer:
    return lambda data: (
        subprocess.run(command, input=data, capture_output=True, check=True, timeout=TIMEOUT).stdout
    )


def tarred(data: bytes, name: str = "file") -> bytes:
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for member, content in (("first", FILLER), (name, data)):
            (entry := tarfile.TarInfo(member)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def zipped(data: bytes, method: int = zipfile.ZIP_DEFLATED) -> bytes:
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        archive.writestr("first", FILLER)
        archive.writestr("file", data)
    return out.getvalue()


def packaged(data: bytes) -> bytes:
    """As a Debian package is."""
    member = tool("xz")(tarred(data))
    header = f"{'data.tar.xz':16}{0:<12}{0:<6}{0:<6}{644:<8}{len(member):<10}`\n"
    return b"!<arch>\n" + header.encode() + member


def in_git_pack(data: bytes) -> bytes:
    script = 'cd "$0" && git init -q . && git hash-object -w --stdin | git pack-objects -q --stdout'
    with tempfile.TemporaryDirectory() as directory:
        return tool("sh", "-c", script, directory)(data)


def lzipped(data: bytes) -> bytes:
    """Put together here, since `xz` reads this format but does not write it."""
    stream = lzma.compress(data, lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, "dict_size": 1 << 23}])
    return b"LZIP\1\x17" + stream + struct.pack("<IQQ", zlib.crc32(data), len(data), len(stream) + 26)


def in_cpio(data: bytes, layout: str = "newc") -> bytes:
    archive = b""
    for name, content in ((b"first\0", b"odd"), (b"file\0", data), (b"TRAILER!!!\0", b"")):
        n, size = len(name), len(content)
        header, unit = {
            "newc": (b"070701" + b"%08X" * 13 % (1, 0o100644, 0, 0, 1, 0, size, 0, 0, 0, 0, n, 0), 4),
            "odc": (
                b"070707" + b"%06o" * 7 % (0, 1, 0o100644, 0, 0, 1, 0) + b"%011o%06o%011o" % (0, n, size),
                1,
            ),
            "bin": (
                struct.pack("<13H", 0o70707, 0, 1, 0o100644, 0, 0, 1, 0, 0, 0, n, *divmod(size, 65536)),
                2,
            ),
        }[layout]
        for part in (header + name, content):
            archive += part + bytes(-len(part) % unit)
    return archive + bytes(-len(archive) % 512)


def twice(pack: Packer) -> Packer:
    return lambda data: pack(FILLER) + pack(data)


def layered(data: bytes, layers: int) -> bytes:
    return layered(gzip.compress(data), layers - 1) if layers else data


brotli = tool("node", "-e", "fs.writeFileSync(1, zlib.brotliCompressSync(fs.readFileSync(0)))")
PACKERS: dict[str, Packer] = {
    "gz": gzip.compress,
    "padded.gz": lambda data: gzip.compress(data) + bytes(999),
    **{f"twice.{name}": twice(tool(name)) for name in ("gzip", "bzip2", "xz", "zstd", "lz4")},
    "pzstd": tool("pzstd", "-c"),
    "lzma": tool("xz", "--format=lzma"),
    "twice.lz": twice(lzipped),
    "newc.cpio": lambda data: in_cpio(gzip.compress(data)),
    "odc.cpio": lambda data: in_cpio(gzip.compress(data), "odc"),
    "bin.cpio.gz": lambda data: gzip.compress(in_cpio(gzip.compress(data), "bin")),
    "initramfs": lambda data: in_cpio(FILLER) + gzip.compress(in_cpio(data)),
    "zlib": zlib.compress,
    "br": brotli,
    "br.tar": lambda data: tarred(brotli(data), "file.br"),
    "gz.tar": lambda data: tarred(gzip.compress(data)),
    "tgz": lambda data: gzip.compress(tarred(data)),
    "deb": packaged,
    "pack": in_git_pack,
    "zip": zipped,
    "unlisted.zip": lambda data: zipped(data) + zipped(FILLER),
    "piped.zip": tool("zip", "-q"),
    "bzip2.zip": lambda data: zipped(data, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda data: zipped(data, zipfile.ZIP_LZMA),
    "jar.war.tgz": lambda data: gzip.compress(tarred(zipped(zipped(data)))),
    "deepest": lambda data: layered(data, 8),
}


def assert_refused_until_exposed(trial: Trial, clean: list[Path], refused: list[Path], reason: str) -> None:
    outcome = trial.spin(ON_DEMAND, "md5sum", *clean, *refused)
    assert outcome.stdout == trial.native("md5sum", *clean).stdout
    assert all(outcome.reports(f"{path}: {reason}") for path in refused)
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, "md5sum", *refused).stdout == trial.native("md5sum", *refused).stdout


@pytest.mark.parametrize("form", PACKERS)
def test_a_packed_key_is_refused_and_anything_else_is_not(trial: Trial, key: bytes, form: str) -> None:
    # The noise keeps the key far from the start, even where it is stored nearly as it is.
    text = FILLER + os.urandom(50_000).hex().encode() + b"\n"
    clean, packed = PACKERS[form](text), PACKERS[form](text + key)
    assert trial.spin(ON_DEMAND, "cat", trial.file(f"site/clean.{form}", clean)).stdout == clean
    refused_unless_exposed(trial, packed, "cat", trial.file(f"site/backup.{form}", packed))


@pytest.mark.parametrize("owner", [PEER, HOME])
def test_so_it_is_where_the_process_moves(trial: Trial, key: bytes, owner: str) -> None:
    trial.rules[0] |= {"owner": owner, "access": "migrate"}
    packed = gzip.compress(key)
    refused_unless_exposed(trial, packed, "cat", trial.file("site/backup", packed))


def in_pdf(data: bytes) -> bytes:
    stream = b"stream\r\n" + zlib.compress(data) + b"\nendstream\n"
    return b"%PDF-1.7\n1 0 obj\n<< /Type /EmbeddedFile /Filter /FlateDecode >>\n" + stream


def in_script(pack: Packer) -> Packer:
    return lambda data: b"#!/bin/sh\nexit\n" + pack(data) + b"and more"


def in_yaml(pack: Packer) -> Packer:
    return lambda data: (
        b"content: |\n  " + base64.encodebytes(pack(data)).replace(b"\n", b"\n  ") + b"\nnext: 1\n"
    )


EMBEDDERS: dict[str, Packer] = {
    **{f"{name}.sh": in_script(tool(name)) for name in ("gzip", "bzip2", "xz", "zstd", "lz4")},
    **{f"{name}.yaml": in_yaml(tool(name)) for name in ("gzip", "bzip2", "xz", "zstd")},
    "lzip.sh": in_script(lzipped),
    "zip.sh": in_script(tool("zip", "-q")),
    "lzma.zip.sh": in_script(PACKERS["lzma.zip"]),
    "makeself": in_script(PACKERS["tgz"]),
    "bundle": in_script(in_git_pack),
    "zip.yaml": in_yaml(zipped),
    "helm": in_yaml(lambda data: base64.b64encode(gzip.compress(base64.b64encode(data)))),
    "yaml.tgz": lambda data: gzip.compress(tarred(in_yaml(gzip.compress)(data))),
    "pdf": in_pdf,
    "pdf.tar": lambda data: tarred(in_pdf(data)),
    "image": lambda data: bytes(1 << 20) + gzip.compress(FILLER)[:99] + zipped(data) + bytes(1 << 20),
    "br.old": brotli,
}


def test_a_key_that_is_packed_among_other_bytes_is_refused(trial: Trial, key: bytes) -> None:
    text = FILLER[:9000]
    clean = [trial.file(f"site/clean.{name}", pack(text)) for name, pack in EMBEDDERS.items()]
    packed = [trial.file(f"site/backup.{name}", pack(text + key)) for name, pack in EMBEDDERS.items()]
    assert_refused_until_exposed(trial, clean, packed, "it holds a private key")


@pytest.mark.parametrize(
    "script",
    [
        "os.pwrite(os.open(path, os.O_WRONLY), b'..', at)",
        "os.ftruncate(os.open(path, os.O_WRONLY), at + 99)",
        # A frame that decoders pass over, with the whole file in it.
        "size = os.path.getsize(path) - 8; "
        "os.pwrite(os.open(path, os.O_WRONLY), b'P*M\\x18' + size.to_bytes(4, 'little'), 0)",
    ],
)
def test_nor_can_it_be_disguised(trial: Trial, key: bytes, script: str) -> None:
    packed, clean = (FILLER + tool("zstd")(data) for data in (key, os.urandom(999)))
    outcome, after = change(trial, script, packed, len(FILLER))
    assert after == packed and outcome.reports("holds a private key")
    assert change(trial, script, clean, len(FILLER))[1] != clean


UNSEARCHABLE: dict[str, tuple[Packer, str]] = {
    "cut short": (lambda data: gzip.compress(data)[:-20], "damaged"),
    "lzip cut short": (lambda data: lzipped(data)[:-30], "damaged"),
    "trailing bytes": (lambda data: gzip.compress(data) + b"what is this?", "damaged"),
    "damaged inside": (lambda data: tarred(tool("xz")(data)[:-20]), "damaged"),
    "unlisted and cut short": (lambda data: zipped(data)[:200] + zipped(data), "damaged"),
    "encrypted": (tool("zip", "-q", "-P", "password"), "encrypted"),
    "rar": (lambda data: b"Rar!\x1a\x07\x01\x00" + data, "method that Spry lacks"),
    "qcow2": (lambda data: b"QFI\xfb\0\0\0\3" + data, "method that Spry lacks"),
    "too deep": (lambda data: layered(data, 9), "more than 8 layers"),
    "bomb": (lambda _: gzip.compress(bytes(16 << 20)) * 65, "more than 1 GiB"),
    "too much to hold": (
        lambda _: gzip.compress(b"PK\3\4") + gzip.compress(bytes(16 << 20)) * 40,
        "512 MiB of memory",
    ),
}


@pytest.mark.parametrize("form", UNSEARCHABLE)
def test_an_archive_that_cannot_be_searched_is_refused(trial: Trial, form: str) -> None:
    pack, cause = UNSEARCHABLE[form]
    trial.domains[PEER]["timeout"] = "1m"
    path = trial.file("site/archive", pack(FILLER))
    outcome = trial.spin(ON_DEMAND, "cat", path)
    assert outcome.stdout == b"" and outcome.reports("cannot be searched", cause, "expose_private_keys")
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, "cat", path).stdout == path.read_bytes()


@pytest.mark.parametrize("name", ["x^2", "index.html.br", "070707" * 20])
def test_a_file_that_only_looks_compressed_is_given_out(trial: Trial, name: str) -> None:
    text = name.encode() + FILLER
    assert trial.spin(ON_DEMAND, "cat", trial.file(f"site/{name}", text)).stdout == text


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("mode", ["ab", "r+b"])
def test_a_key_that_is_packed_after_opening_is_refused(
    trial: Trial, key: bytes, reader: str, mode: str
) -> None:
    packed = gzip.compress(key)
    clean = gzip.compress(b"clean").ljust(len(packed), b"\0")
    archive, source = trial.file("site/archive", clean), trial.file("source", packed)
    # A second name of the file stands in for its owner's program.
    os.link(archive, editor := trial.directory / "editor")
    script = f"""{PRELUDE}
with open(sys.argv[2], "{mode}") as editor:
    at = editor.tell() + 200
    editor.write(open(sys.argv[3], "rb").read())
{READERS[reader]}
"""
    command = [*PYTHON, "-c", script, archive, editor, source]
    outcome = trial.spin(ON_DEMAND, *command)
    assert outcome.stdout == b"" and outcome.reports("holds a private key")
    archive.write_bytes(clean)
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, *command).stdout == packed[200:260]


def test_compressed_data_in_a_fifo_is_refused(trial: Trial, key: bytes) -> None:
    fifo, packed = trial.file("site/empty", b"").with_name("fifo"), gzip.compress(key)
    os.mkfifo(fifo)
    with fifo.open("r+b", buffering=0) as writer:
        writer.write(2 * packed)
        outcome = trial.spin(ON_DEMAND, "head", "-c", len(packed), fifo)
        assert outcome.stdout == b"" and outcome.reports("compressed data", "expose_private_keys")
        trial.rules[0]["expose_private_keys"] = True
        assert trial.spin(ON_DEMAND, "head", "-c", len(packed), fifo).stdout == packed


UNSIGNED: dict[str, Packer] = {
    "zlib": zlib.compress,
    "brotli": brotli,
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    "base64": lambda data: base64.b64encode(gzip.compress(data)),
    "noise": lambda _: random.Random(0).randbytes(500),
}


@pytest.mark.parametrize("before", [b"", b"An earlier writer's line\n"])
@pytest.mark.parametrize("form", UNSIGNED)
def test_so_is_such_data_with_no_signature(trial: Trial, key: bytes, form: str, before: bytes) -> None:
    """It is read a byte at a time. A second name of the FIFO stands in for its owner's program."""
    trial.rules[0]["write"] = True
    os.mkfifo(fifo := trial.file("site/empty", b"").with_name("fifo"))
    os.link(fifo, outside := trial.directory / "fifo")
    script = f"""import os
ours, owners = os.open("{fifo}", os.O_RDWR), os.open("{outside}", os.O_RDWR)
for data in {[before, UNSIGNED[form](key + FILLER[:999])]}:
    os.write(owners, data)
    for _ in data: os.write(1, os.read(ours, 1))
"""
    outcome = trial.spin(ON_DEMAND, *PYTHON, "-c", script, traced=False)
    assert outcome.reports("compressed data") == (form != "noise")
    # Base64 is known by its first digits, which have only the header.
    assert outcome.stdout.startswith(before)
    assert len(outcome.stdout) - len(before) in {"noise": [500], "base64": range(16)}.get(form, [0])


@pytest.mark.parametrize("first", ["", "os.pwrite(f, bytes(1), os.fstat(f).st_size); "])
def test_an_archive_with_a_key_keeps_its_signature(trial: Trial, key: bytes, first: str) -> None:
    script = f"f = os.open(path, os.O_WRONLY); {first}os.pwrite(f, b'..', 0)"
    outcome, after = change(trial, script, packed := gzip.compress(key))
    assert after.startswith(packed) and outcome.reports("holds a private key")
    assert change(trial, script, gzip.compress(FILLER))[1].startswith(b"..")
    assert change(trial, "open(path, 'wb', 0).write(b'new')", packed)[1] == b"new"


def test_a_program_can_make_and_change_archives(trial: Trial) -> None:
    trial.rules[0]["write"] = True
    site = trial.file("site/one", FILLER).parent
    script = f"""cd {site} && cp one two && zip -q all one && zip -qg all two && gzip < one > log.gz &&
        gzip < two >> log.gz && tar czf all.tgz log.gz all.zip && tar xzOf all.tgz log.gz | gunzip"""
    outcome = trial.spin(ON_DEMAND, "sh", "-c", script)
    assert outcome.stdout == 2 * FILLER and not outcome.reports("refused")
    with zipfile.ZipFile(site / "all.zip") as archive:
        assert archive.read("one") == archive.read("two") == FILLER


def test_a_brotli_file_is_searched_before_it_loses_its_suffix(trial: Trial, key: bytes) -> None:
    trial.rules[0]["write"] = True
    clean, packed = brotli(FILLER), brotli(FILLER + key)
    site = trial.file("site/clean.br", clean).parent
    trial.file("site/key.br", packed)
    script = f"""cd {site}; mv clean.br clean; mv key.br key2.br
        ln key2.br link; mv key2.br key; cat clean link key"""
    outcome = trial.spin(ON_DEMAND, "sh", "-c", script)
    assert outcome.stdout == clean and outcome.reports("holds a private key")
    assert (site / "key2.br").read_bytes() == packed
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, "sh", "-c", script).stdout == clean + 2 * packed


def test_a_brotli_file_is_searched_under_any_name(trial: Trial, key: bytes) -> None:
    script = """const data = fs.readFileSync(0), { BROTLI_PARAM_QUALITY: quality } = zlib.constants;
        const pack = (level) => zlib.brotliCompressSync(data, { params: { [quality]: level } });
        console.log([0, 1, 2, 5, 9, 11].map((level) => pack(level).toString("hex")).join(" "))"""

    def files(name: str, data: bytes) -> list[Path]:
        forms = [bytes.fromhex(it.decode()) for it in tool("node", "-e", script)(data).split()]
        return [trial.file(f"site/{name}{n}.old", it) for n, it in enumerate([*forms, tarred(forms[-1])])]

    text = Path(__file__).read_bytes()
    clean, packed = files("clean", text), files("key", text + key)
    outcome = trial.spin(ON_DEMAND, "md5sum", *clean, *packed)
    assert outcome.stdout == trial.native("md5sum", *clean).stdout
    assert all(outcome.reports(f"{path}: it holds a private key") for path in packed)
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, "md5sum", *packed).stdout == trial.native("md5sum", *packed).stdout


def test_a_read_from_deep_inside_packed_data_is_refused(trial: Trial, key: bytes) -> None:
    noise = random.Random(0).randbytes(300_000).hex().encode() + b"\n"

    # This takes the search more than one step to get through.
    def after_much(data: bytes) -> bytes:
        return b"\1" * (9 << 20) + gzip.compress(data)

    forms = {"script": EMBEDDERS["gzip.sh"], "yaml": EMBEDDERS["gzip.yaml"], "image": after_much}
    clean = [trial.file(f"site/clean.{name}", pack(noise)) for name, pack in forms.items()]
    packed = [
        trial.file(f"site/key.{name}", b"\n" * 50_000 + pack(noise + key)) for name, pack in forms.items()
    ]
    tail = ["sh", "-c", 'for file; do tail -c 3000 "$file"; done', "sh"]
    outcome = trial.spin(ON_DEMAND, *tail, *clean, *packed)
    assert outcome.stdout == trial.native(*tail, *clean).stdout
    assert all(outcome.reports(f"{path}: it holds a private key") for path in packed)
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, *tail, *packed).stdout == trial.native(*tail, *packed).stdout


@pytest.mark.parametrize("has_key", [True, False])
def test_so_it_is_when_the_data_comes_behind_a_descriptor(trial: Trial, key: bytes, has_key: bool) -> None:
    end, noise = 20 << 20, random.Random(0).randbytes(300_000).hex().encode()
    image = trial.file("site/image", bytes(range(256)) * (end // 256))
    source = trial.file("source", packed := gzip.compress(noise + key * has_key))
    os.link(image, editor := trial.directory / "editor")
    script = f"""import os
ours, owners = os.open("{image}", os.O_RDONLY), os.open("{editor}", os.O_WRONLY)
os.pread(ours, 1, {end - 1})
os.pwrite(owners, open("{source}", "rb").read(), {end - len(packed)})
os.write(1, os.pread(ours, 3000, {end - 3000}))
"""
    outcome = trial.spin(ON_DEMAND, *PYTHON, "-c", script, traced=False)
    assert outcome.stdout == (b"" if has_key else packed[-3000:])
    assert outcome.reports("holds a private key") == has_key


def test_the_later_pieces_of_an_archive_are_refused(trial: Trial, key: bytes) -> None:
    noise = random.Random(0).randbytes(90_000)
    site = trial.file("site/noise", noise).parent
    trial.file("site/all", gzip.compress(noise.hex().encode() + key))
    script = """cd "$0"; split -n 3 all; split -b 40k -d --additional-suffix=.bin all part
        split -b 40k -a 3 all b.tgz.; split -b 40k --numeric-suffixes=1 -a 3 all b.7z.
        base64 all | split -b 70k - text; zip -qs 64k b.zip noise
        split -n 2 noise other; cp all 00.log; echo text > 01.log"""
    assert trial.native("sh", "-c", script, site).status == 0
    later = [site / it for it in ("xab", "xac", "part02.bin", "b.tgz.aab", "b.7z.002", "textab", "b.zip")]
    others = [site / "otherab", site / "01.log"]
    assert_refused_until_exposed(trial, others, later, "it is a later piece")


def test_the_root_process_gives_out_no_archive(trial: Trial, key: bytes) -> None:
    trial.rules[0] |= {"write": True, "guard": {"append_only": True}}
    script = "import os, sys; os.write(1, os.read(os.open(sys.argv[1], os.O_RDWR | os.O_APPEND), 9999))"
    command = [*PYTHON, "-c", script, trial.file("site/log", packed := gzip.compress(key))]
    outcome = trial.spin(ON_DEMAND, *command)
    assert outcome.stdout == b"" and outcome.reports("open it one way only")
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, *command).stdout == packed


def test_no_packed_key_reaches_home_and_the_search_is_confined_and_holds_up_nothing(lab: Lab) -> None:
    directory, owner = lab.customer.private, lab.customer
    packed, clean = gzip.compress(Key(owner, "RSA-2048").pem().encode()), gzip.compress(os.urandom(999))
    for name, content in {"key": packed, "clean": clean, "slow": tool("bzip2")(FILLER) * 400}.items():
        owner.file(directory / f"{name}.gz").write_bytes(content)
    deployment = Deployment(lab, policy(lab, f"resources: [{{ path: {directory}/**, owner: customer }}]\n"))
    deployment.serve(capture=True)
    lab.cdn.run(*deployment.spin(), "cksum", directory / "key.gz", directory / "clean.gz", check=False)
    received = lab.cdn.file(CAPTURE).read_bytes()
    assert clean in received and packed[20:60] not in received

    def is_confined(pid: int) -> bool:
        try:
            is_search = b"search-archive" in Path(f"/proc/{pid}/cmdline").read_bytes()
            return is_search and status(pid, "Seccomp") == ["2"] and "0" not in status(pid, "Uid")
        except OSError:
            return False

    def read(name: str) -> str:
        return lab.cdn.run(*deployment.spin(), "head", "-c", "2", directory / name, check=False).stdout

    owner.file(directory / "page").write_text("ok")
    reader = lab.cdn.spawn(*deployment.spin(), "cksum", directory / "slow.gz")
    reader.wait_until(lambda: any(map(is_confined, owner.pids())), "a confined search")
    os.kill(search := next(filter(is_confined, owner.pids())), signal.SIGSTOP)
    assert read("page") == "ok"
    assert reader.wait() != 0 and "still being searched" in reader.output()
    os.kill(search, signal.SIGCONT)
    wait_until(lambda: read("slow.gz") == "BZ", "the verdict", TIMEOUT)
