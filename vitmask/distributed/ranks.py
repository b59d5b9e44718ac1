"""A job's process group: how its ranks meet, and the small values that they exchange.

Those values go over gloo on the hosts, so no device waits for them. Gradients are DDP's business.
"""

import ipaddress
import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from vitmask.distributed.cluster import RankAddress
from vitmask.distributed.devices import Hardware
from vitmask.distributed.resources import limit_threads
from vitmask.distributed.signals import Watchdog
from vitmask.errors import ConfigError
from vitmask.failures import FailedElsewhere, Failure
from vitmask.settings.keys import differing_keys
from vitmask.terminal import duration, say, some_of, warn

Value = TypeVar("Value")

SECONDS_IN_SILENCE, SECONDS_TO_ARRIVE = 20.0, 1800.0
_TIME_TO_GET_READY = timedelta(hours=3)  # a first index of ImageNet on a network disk can take an hour
_TIME_TO_REQUEUE = timedelta(minutes=2)


class Ranks:
    """A job's process group, as one of its ranks sees it. A lone process is a group of one."""

    def __init__(self, hardware: Hardware, address: RankAddress) -> None:
        self.hardware, self.address = hardware, address
        self.rank, self.world, self.device = address.rank, hardware.world, hardware.device(address)
        self.is_main = address.rank == 0
        self.watchdog = Watchdog(self.rank)
        self._store: Any = None
        self._group: Any = None

    @contextmanager
    def joined(self) -> Iterator[None]:
        """A block in which the ranks are connected. An error leaves it as the first one that any rank had."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        limit_threads(self.hardware.per_node)
        try:
            if self.world > 1:
                self._connect()
            yield
        except Exception as error:
            raise FailedElsewhere(self.first_failure(error)) from error
        if self.world > 1:
            dist.destroy_process_group()

    def _connect(self) -> None:
        self._store = _rendezvous(self.address, self.hardware)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.world)
        self._group = dist.new_group(backend="gloo", timeout=_TIME_TO_GET_READY)

    @contextmanager
    def main_leaves_first(self) -> Iterator[None]:
        """A block that the others enter once rank 0 has left it, since their exit may get rank 0 killed."""
        if self._store is not None and not self.is_main:
            with suppress(RuntimeError):  # the store went with its host
                self._store.wait(["left"], _TIME_TO_REQUEUE)
        try:
            yield
        finally:
            if self._store is not None and self.is_main:
                with suppress(RuntimeError):
                    self._store.set("left", "")

    def first_failure(self, error: BaseException) -> Failure:
        """The first error on any rank. The later ones are only closed connections."""
        failure = Failure.of(error, f" on rank {self.rank}" if self.world > 1 else "")
        if self._store is not None:
            with suppress(RuntimeError):  # the store went with its host
                first = self._store.compare_set("failure", "", json.dumps(asdict(failure)))
                return Failure(**json.loads(first))
        return failure

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in the order of the ranks."""
        self.watchdog.advance()
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def from_main(self, value: Value) -> Value:
        """Rank 0's value."""
        self.watchdog.advance()
        box = [value]
        if self.world > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def largest(self, *numbers: int) -> list[int]:
        """The maximum of each number over the ranks."""
        self.watchdog.advance()
        if self.world == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def barrier(self) -> None:
        self.largest(0)

    def confirm_same(self, facts: Mapping[str, Any]) -> None:
        """Raise on every rank, naming the differences, unless all hold the same facts."""
        everyone = self.gather(facts)
        if keys := differing_keys(*everyone):
            lines = [
                f"  {key}: {' and '.join(dict.fromkeys(str(f.get(key)) for f in everyone))}" for key in keys
            ]
            raise ConfigError(
                "\n".join(["The ranks differ in:", *lines, "Give every node the same command and files."])
            )

    def warn(self, text: str) -> None:
        if self.is_main:
            warn(text)

    def say(self, text: str, style: str | None = None) -> None:
        if self.is_main:
            say(text, style)


def _rendezvous(address: RankAddress, hardware: Hardware) -> Any:
    """The job's store, once every rank has reached it. torch's own wait would not say who is missing."""
    store = dist.PrefixStore(f"vitmask/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", _open_store(address))
    store.set_timeout(_TIME_TO_GET_READY)
    keys = [f"arrived/{rank}" for rank in range(hardware.world)]

    def absent() -> str:
        ranks = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
        return f"rank{'s' * (len(ranks) > 1)} {some_of(ranks)}"

    store.set(keys[address.rank], _resolve(address.store[0]) if isinstance(address.store, tuple) else "")
    _wait_until(lambda: store.check(keys), absent, speaks=address.rank == 0)
    is_ours_to_choose = hardware.nodes > 1 and "GLOO_SOCKET_IFNAME" not in os.environ
    if is_ours_to_choose and (interface := gloo_interface([seen.decode() for seen in store.multi_get(keys)])):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    return store


def _open_store(address: RankAddress) -> dist.Store:
    assert address.store is not None
    if isinstance(address.store, Path):
        return dist.FileStore(str(address.store))
    host, port = address.store
    torchrun_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serves = address.rank == 0 and not torchrun_serves
    if not serves:  # TCPStore would wait too, but no signal could end that
        _wait_until(
            lambda: _is_listening(host, port), lambda: f"rank 0 at {host}", speaks=not address.local_rank
        )
    try:
        return dist.TCPStore(host, port, is_master=serves, wait_for_workers=False)
    except RuntimeError as error:
        raise ConfigError(
            f"The ranks cannot meet at {host}: {error}. Check MASTER_ADDR and MASTER_PORT."
        ) from None


def _wait_until(has_arrived: Callable[[], bool], awaited: Callable[[], str], *, speaks: bool) -> None:
    """Wait for other ranks to start, explain a long wait once, and give up in the end."""
    remedy = (
        "Every rank must run this command, and reach rank 0's node. In a shell that srun opened, put "
        "srun before the command, or unset SLURM_STEP_NUM_TASKS to run alone."
    )
    started = time.monotonic()
    while not has_arrived():
        waited = time.monotonic() - started
        if speaks and waited > SECONDS_IN_SILENCE:
            speaks = False
            warn(f"Still waiting for {awaited()} to start. {remedy}")
        if waited > SECONDS_TO_ARRIVE:
            raise ConfigError(f"Gave up waiting for {awaited()} after {duration(waited)}. {remedy}")
        time.sleep(min(0.02 + waited / 10, 1.0))


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=5):
        return True
    return False


def gloo_interface(main_addresses: list[str]) -> str | None:
    """The network interface that leads to the other nodes, if gloo would not find it.

    gloo listens where the host's name resolves to, which on Debian and in many containers is loopback.

    Args:
        main_addresses: The address of rank 0's node, as each rank resolves it. There it may be loopback too.
    """
    main = next(filter(_is_outward, main_addresses), None)
    if main is None or _is_outward(_resolve(socket.gethostname())):
        return None
    own = _source_address(main)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if own in (entry.address for entry in entries)), None)


def _resolve(host: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(host)
    return ""


def _is_outward(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def _source_address(destination: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((destination, 1))  # which only looks up the route, and sends nothing
        return route.getsockname()[0]
