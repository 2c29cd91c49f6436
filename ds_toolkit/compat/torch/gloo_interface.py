"""Choose gloo's network interface where its own choice would be loopback.

gloo listens at the address of the host's name, or on loopback if that is not one of the host's. Debian, Ubuntu and many
containers resolve the name to 127.0.1.1 or the like, which no other machine can reach.
"""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil
import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Name the interface that routes to MASTER_ADDR, unless the user has named one. All ranks call this."""
    own = _source_address(os.environ["MASTER_ADDR"])
    store.set(f"ds_toolkit/address/{rank}", own or "")
    if os.environ.get(_VARIABLE) or _has_reachable_name():
        return
    if own is None:
        # On the first machine, MASTER_ADDR may be its own name, and so loopback too. It takes its route to another.
        others = (store.get(f"ds_toolkit/address/{other}").decode() for other in range(size))
        own = next((_source_address(address) for address in others if address), None)
    for interface, addresses in psutil.net_if_addrs().items():
        if own in (entry.address for entry in addresses):
            os.environ[_VARIABLE] = interface
            return


def _source_address(host: str) -> str | None:
    """This machine's address on its route to the host. None if that is loopback, or if there is no route."""
    with suppress(socket.gaierror):
        # Any port will do, since connecting a datagram socket sends nothing.
        for family, kind, _, _, address in socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                source: str = probe.getsockname()[0]
                return None if ip_address(source).is_loopback else source
    return None


def _has_reachable_name() -> bool:
    """Whether gloo's own choice, the first address of the host's name that can be bound, is other than loopback."""
    with suppress(socket.gaierror):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return not ip_address(address[0]).is_loopback
    return False
