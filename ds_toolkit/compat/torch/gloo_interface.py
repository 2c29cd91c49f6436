"""Choose gloo's network interface when gloo itself would choose loopback.

gloo listens on the address that the hostname resolves to, or on loopback if that address does not belong to the
machine. Debian, Ubuntu and many containers resolve the hostname to 127.0.1.1 or similar, which no other machine can
reach.
"""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil
import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Set GLOO_SOCKET_IFNAME to the network interface that routes to MASTER_ADDR. All ranks must call this.

    Nothing changes if the variable is set already, or if gloo would choose a reachable address by itself.
    """
    own_address = _source_address(os.environ["MASTER_ADDR"])
    store.set(f"ds_toolkit/address/{rank}", own_address or "")
    if os.environ.get(_VARIABLE) or _has_reachable_name():
        return
    if own_address is None:
        # On rank 0's machine, MASTER_ADDR may resolve to loopback too. Use the route to another machine instead.
        others = (store.get(f"ds_toolkit/address/{other}").decode() for other in range(size))
        own_address = next((_source_address(address) for address in others if address), None)
    for interface, addresses in psutil.net_if_addrs().items():
        if own_address in (entry.address for entry in addresses):
            os.environ[_VARIABLE] = interface
            return


def _source_address(host: str) -> str | None:
    """Return this machine's address on its route to `host`, or None if the route is loopback or does not exist."""
    with suppress(socket.gaierror):
        # Any port will do, since connecting a datagram socket sends nothing.
        for family, kind, _, _, address in socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                source: str = probe.getsockname()[0]
                return None if ip_address(source).is_loopback else source
    return None


def _has_reachable_name() -> bool:
    """Return whether gloo's default address is not loopback, so that other machines can reach it.

    gloo's default is the first address of the hostname that it can bind to.
    """
    with suppress(socket.gaierror):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return not ip_address(address[0]).is_loopback
    return False
