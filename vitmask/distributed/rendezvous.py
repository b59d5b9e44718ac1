"""How a job's ranks find each other: the store that they share, and the network that gloo uses."""

import ipaddress
import os
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import urlparse

import psutil
import torch.distributed as dist

from vitmask.distributed.devices import RankAddress
from vitmask.distributed.watchdog import name_ranks
from vitmask.errors import ConfigError
from vitmask.terminal import duration, warn

# For a rank that is still getting ready. A first index of ImageNet on a network disk can take an hour.
SLOWEST_RANK = timedelta(hours=3)
_SECONDS_IN_SILENCE, _SECONDS_TO_ARRIVE = 20.0, 1800.0


def meet(address: RankAddress, world: int, nodes: int) -> Any:
    """The job's store, once every rank has reached it. A long wait is explained, and a signal can end it."""
    host = urlparse(address.rendezvous).hostname or os.environ.get("MASTER_ADDR", "this machine")
    wait, outcome = _Wait(), SimpleQueue[Any]()

    def connect() -> None:
        try:
            outcome.put(_open_store(address, world))
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=connect, daemon=True).start()
    store = None
    while store is None:
        wait.note(f"rank 0 at {host}" if address.rank else "the other ranks", speaks=not address.local_rank)
        with suppress(Empty):
            store = outcome.get(timeout=0.2)
    if isinstance(store, Exception):
        raise ConfigError(f"The ranks cannot meet at {host}: {store}. Check MASTER_ADDR and MASTER_PORT.")

    keys = [f"arrived/{rank}" for rank in range(world)]
    store.set(keys[address.rank], _resolved(host) if nodes > 1 else "")
    while not store.check(keys):
        missing = [] if address.rank else [rank for rank, key in enumerate(keys) if not store.check([key])]
        wait.note(name_ranks(missing) if missing else "the other ranks", speaks=not address.rank)
        time.sleep(0.02)
    is_ours_to_choose = nodes > 1 and "GLOO_SOCKET_IFNAME" not in os.environ
    if is_ours_to_choose and (interface := gloo_interface([seen.decode() for seen in store.multi_get(keys)])):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    return store


def gloo_interface(main_addresses: list[str]) -> str | None:
    """The network interface that leads to the other nodes, if gloo would not find it.

    gloo listens where the host's name resolves to, which on Debian and in many containers is loopback.

    Args:
        main_addresses: The address of rank 0's node, as each rank resolves it. There it may be loopback too.
    """
    main = next(filter(_is_outward, main_addresses), None)
    if main is None or _is_outward(_resolved(socket.gethostname())):
        return None
    own = _source_address(main)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if own in (entry.address for entry in entries)), None)


class _Wait:
    """A wait for other ranks, which is explained once and does not last for ever."""

    def __init__(self) -> None:
        self._started, self._has_spoken = time.monotonic(), False

    def note(self, awaited: str, *, speaks: bool) -> None:
        waited = time.monotonic() - self._started
        remedy = (
            "Every rank must run this command, and reach rank 0's node. In a shell that srun opened, put "
            "srun before the command, or unset SLURM_STEP_NUM_TASKS to run alone."
        )
        if waited > _SECONDS_TO_ARRIVE:
            raise ConfigError(f"Gave up waiting for {awaited} after {duration(waited)}. {remedy}")
        if waited > _SECONDS_IN_SILENCE and speaks and not self._has_spoken:
            self._has_spoken = True
            warn(f"Still waiting for {awaited} to start. {remedy}")


def _open_store(address: RankAddress, world: int) -> Any:
    url = urlparse(address.rendezvous)
    if url.hostname and url.port:  # dist.rendezvous would wait for all, and not say who is missing
        store: Any = dist.TCPStore(
            url.hostname, url.port, world, address.rank == 0, SLOWEST_RANK, wait_for_workers=False
        )
    else:
        store, _, _ = next(dist.rendezvous(address.rendezvous, address.rank, world, timeout=SLOWEST_RANK))
        store.set_timeout(SLOWEST_RANK)  # a store in a file ignores the argument
    return dist.PrefixStore(f"vitmask/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


def _resolved(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError:
        return ""


def _is_outward(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def _source_address(destination: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((destination, 1))  # which only looks up the route, and sends nothing
        return route.getsockname()[0]
