"""Blocks and logs non-loopback traffic in each Python process with this directory on its path."""

import os
import sys

LOOPBACK_HOSTS = {"127.0.0.1", "::1", "::ffff:127.0.0.1", "localhost", None}


def block_external_traffic(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in LOOPBACK_HOSTS:
        with open(os.environ["GUARD_LOG"], "a") as log:
            log.write(f"{event} {host} by {sys.argv[:1]}\n")
        raise OSError(f"the network guard blocked {event} to {host}")


sys.addaudithook(block_external_traffic)
