"""Uses a key through Python's libraries. The programs beside it take the same arguments, and print the same.

sign FILE SCHEME | keep FILE SCHEME, which signs and gives the file, in PEM, DER or OpenSSH's format |
 unwrap FILE SCHEME, which signs and gives what the file's base64 decodes to (Python and Go) |
 decrypt FILE PADDING CIPHERTEXT | hmac FILE SPELLING HASH | sigv4 FILE REGION
reuse FILE WAY, which makes an HMAC and one of SigV4's keys, and then uses the secret again
"""

import base64
import hashlib
import hmac
import sys
from pathlib import Path

MESSAGE = b"a message"
operation, content, choice = sys.argv[1], Path(sys.argv[2]).read_bytes(), sys.argv[3]

if operation == "hmac":
    spell = {
        "whole": lambda: content,
        "trimmed": lambda: content.decode().strip().encode(),
        "hex": lambda: bytes.fromhex(content.decode()),
        "base64": lambda: base64.b64decode(content),
        "part": lambda: content[:20],
    }
    key, name = spell[choice](), sys.argv[4]
    first = hmac.new(key, MESSAGE[:2], name)
    second = first.copy()
    first.update(b"nother")
    second.update(MESSAGE[2:])
    result = hmac.digest(key, MESSAGE, name)
    assert second.digest() == result != first.digest()
elif operation == "reuse":
    ways = {
        "key": lambda: hmac.digest(content, MESSAGE, "sha256"),
        "day key": lambda: hmac.digest(b"AWS4" + content, b"20260101", "sha256"),
        "copy": lambda: b"Bearer " + content,
        "hash": lambda: hashlib.sha256(content).digest(),
        "hashed key": lambda: hmac.digest(hashlib.sha256(content).digest(), MESSAGE, "sha256"),
    }
    ways["key"]()
    hmac.digest(ways["day key"](), b"eu-west-1", "sha256")
    result = ways[choice]()
elif operation == "sigv4":
    result = b"AWS4" + content.strip()
    for part in [b"20260101", choice.encode(), b"s3", b"aws4_request", MESSAGE]:
        result = hmac.digest(result, part, "sha256")
else:
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec, padding

    form = "der" if content[0] == 0x30 else "ssh" if b"OPENSSH" in content else "pem"
    if operation == "unwrap":
        decoded = base64.b64decode(b"".join(content.splitlines()[1:-1]))
    key, sha256 = getattr(serialization, f"load_{form}_private_key")(content, None), hashes.SHA256()
    options = {
        "pkcs1": [padding.PKCS1v15(), sha256],
        "pss": [padding.PSS(padding.MGF1(sha256), 32), sha256],
        "ecdsa": [ec.ECDSA(sha256)],
        "eddsa": [],
        "oaep": [padding.OAEP(padding.MGF1(sha256), sha256, b"label")],
    }[choice]
    result = (
        key.sign(MESSAGE, *options)
        if operation != "decrypt"
        else key.decrypt(bytes.fromhex(sys.argv[4]), options[0])
    )
print((content if operation == "keep" else decoded if operation == "unwrap" else result).hex())
