"""Says whether traffic between hosts is encrypted, and tries this machine's certificate."""

import socket
from contextlib import suppress

from .findings import Finding, ok, warning

ADVICE = (
    "RAY_TLS_SERVER_CERT and RAY_TLS_SERVER_KEY must name a valid certificate and its key, signed "
    "by the CA in RAY_TLS_CA_CERT."
)


def examine() -> Finding:
    from tensorwire.channels.control import tls

    if not tls.is_enabled():
        return ok("off between hosts, as is Ray's; RAY_USE_TLS=1 turns both on", encrypted=False)
    one, other = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with (
        tls.TlsSocket(one, tls.context(is_server=False)) as client,
        tls.TlsSocket(other, tls.context(is_server=True)) as server,
    ):
        while not server.is_established:
            for end in (client, server):
                with suppress(BlockingIOError):
                    end.recv(1)
    summary = "mutual TLS between hosts, with Ray's certificates"
    if tls.is_required():
        return ok(summary, encrypted=True)
    summary += f"; {tls.OPT_IN} lets NCCL and Gloo cross unencrypted"
    return warning(summary, "Unset it, unless you trust the network.", encrypted=True)
