"""Lightning's DDP, on ranks that are running already, and with gradients that repeat bit for bit."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch.nn.parallel import DistributedDataParallel

from vitmask.distributed.ranks import Ranks
from vitmask.training._compat import remove_hooks


class AlreadyLaunched(LightningEnvironment):
    """The cluster environment of ranks that vitmask, torchrun or srun has started."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def global_rank(self) -> int:
        return self.ranks.rank  # Lightning would assume that srun fills one node before the next

    def local_rank(self) -> int:
        return self.ranks.address.local_rank

    def node_rank(self) -> int:
        return self.ranks.rank // self.ranks.hardware.per_node

    def teardown(self) -> None:
        pass


class RepeatableDDP(DDPStrategy):
    """DDP whose sum over CPU ranks is the same before and after a resume. It sends constant buffers once."""

    def __init__(self, *, buffers_change: bool, **options: Any) -> None:
        super().__init__()
        self.buffers_change, self.options = buffers_change, options

    def configure_ddp(self) -> None:
        # Lightning builds it on a side stream, for CUDA graphs. Each backward pass would then wait for it.
        devices = self.determine_ddp_device_ids()
        self.model = wrapped = DistributedDataParallel(self.model, device_ids=devices, **self.options)
        wrapped.broadcast_buffers = self.buffers_change  # only now, so that they have been sent once
        if self.root_device.type == "cpu" and self.world_size > 2:
            wrapped.register_comm_hook(None, _mean_in_rank_order)


def wrap_again(strategy: Strategy) -> None:
    """Build any DDP anew. It averages only the parameters that trained when it was built."""
    if isinstance(strategy, DDPStrategy) and isinstance(strategy.model, DistributedDataParallel):
        remove_hooks(strategy.model)
        strategy.model = strategy.model.module
        strategy.configure_ddp()


def _mean_in_rank_order(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook that averages gradients in a fixed order.

    A ring's order of sums follows the buckets, which DDP regroups after the first step of every resume.
    """
    own = bucket.buffer()
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, own, async_op=True).get_future()
    return gathered.then(lambda _: own.copy_(sum(parts[1:], parts[0])).div_(len(parts)))
