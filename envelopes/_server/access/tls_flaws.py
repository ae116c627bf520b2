"""Flaws in TLS files that load without complaint, and show only as handshakes that fail."""

from __future__ import annotations

import base64
import contextlib
import re
import ssl

PRIVATE_KEY = re.compile(rb"PRIVATE KEY-----\s+([A-Za-z0-9+/\s]*)")

_NOT_FOR_GRPC = {"Ed25519": "06032b6570", "Ed448": "06032b6571", "P-521": "06052b81040023"}  # their OIDs, in DER
_VERIFY_PARTIAL_CHAIN = 0x80000  # ssl names it from Python 3.10 on
_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's codes


def kind_that_grpc_lacks(key: bytes) -> str:
    """A key names its kind near its start."""
    digits = b"".join(b"".join(PRIVATE_KEY.findall(key)[:1]).split())[:128]
    start = base64.b64decode(digits[: len(digits) // 4 * 4])
    return next((kind for kind, oid in _NOT_FOR_GRPC.items() if bytes.fromhex(oid) in start), "")


def fault_of_dates(server: ssl.SSLContext, cert: bytes) -> str:
    """ssl cannot read a certificate's dates, but it checks them in a handshake. So one is held in memory."""
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_flags |= _VERIFY_PARTIAL_CHAIN
    client.load_verify_locations(cadata=cert.decode("ascii", "ignore"))
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    try:
        for end in ends * 2:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError as error:
        return error.verify_message if error.verify_code in (_NOT_YET_VALID, _EXPIRED) else ""
    except ssl.SSLError:
        pass  # the server wants a certificate from this client
    return ""
