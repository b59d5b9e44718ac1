"""What a job's processes tell each other. It goes over gloo on the hosts, so no device waits for it."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vitmask.distributed.cores import cores_of_rank
from vitmask.distributed.devices import Hardware, RankAddress
from vitmask.distributed.rendezvous import SLOWEST_RANK, meet
from vitmask.distributed.watchdog import Watchdog
from vitmask.errors import ConfigError
from vitmask.failures import FailedElsewhere, Failure
from vitmask.settings.keys import differing_keys
from vitmask.terminal import say, warn

Value = TypeVar("Value")
_TIME_TO_REQUEUE = timedelta(minutes=2)


class Ranks:
    """A job's process group, as one of its ranks sees it."""

    def __init__(self, hardware: Hardware, address: RankAddress) -> None:
        self.hardware, self.address = hardware, address
        self.rank, self.world, self.device = address.rank, hardware.world, hardware.device(address)
        self.is_main = address.rank == 0
        self.watchdog = Watchdog(self.rank, self.world)
        self._store: Any = None
        self._group: Any = None

    @contextmanager
    def joined(self, before_giving_up: Callable[[int], None] = lambda signum: None) -> Iterator["Ranks"]:
        """An error in the block leaves it as the job's first failure, on whichever rank that was.

        If the job cannot act on a stop signal, `before_giving_up` gets it, and then the process ends.
        """
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.world > 1:
            if "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(cores_of_rank(self.hardware.per_node))
            self._store = meet(self.address, self.world, self.hardware.nodes)
        try:
            with self.watchdog.watching(self._store, before_giving_up):
                if self.world > 1:
                    self._connect()
                yield self
        except Exception as error:
            raise FailedElsewhere(self.first_failure(error)) from error
        if self.world > 1:
            dist.destroy_process_group()

    def _connect(self) -> None:
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.world)
        self._group = dist.new_group(backend="gloo", timeout=SLOWEST_RANK)

    @contextmanager
    def main_leaves_first(self) -> Iterator[None]:
        """The others wait until rank 0 has been through this block, since their exit may get it killed."""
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
        """When one rank fails, the others see only a closed connection. The store has the real error."""
        failure = Failure.of(error, f" on rank {self.rank}" if self.world > 1 else "")
        if self._store is not None:
            with suppress(RuntimeError):  # the store went with its host
                return Failure(
                    **json.loads(self._store.compare_set("failure", "", json.dumps(asdict(failure))))
                )
        return failure

    def gather(self, value: Value) -> list[Value]:
        self.watchdog.advance()
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def from_main(self, value: Value) -> Value:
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
