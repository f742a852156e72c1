"""The processes of a run, and what they do together. A world of one does none of it."""

import dataclasses
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.engine.parallel.place import Place
from halfstep.errors import UserError
from halfstep.phases import phase

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    place: Place | None = None
    hosts: Any = None
    """The group for what lies in the hosts' memory, so that no GPU is made to wait for it."""
    devices: Any = None
    """The group for tensors on `device`."""
    device: torch.device = dataclasses.field(default=torch.device("cpu"))

    @property
    def rank(self) -> int:
        return self.place.rank if self.place else 0

    @property
    def size(self) -> int:
        return self.place.size if self.place else 1

    @property
    def is_first(self) -> bool:
        """Only the first process speaks and uses the run's folder, so hosts need not share one."""
        return self.rank == 0

    def on(self, device: torch.device) -> "World":
        """With a device of this kind for each process."""
        if self.place is None or device.type == "cpu":
            return dataclasses.replace(self, device=device, devices=self.hosts)
        if not (found := torch.cuda.device_count()):
            raise UserError(f"{socket.gethostname()} has no GPU. Leave it out, or give --device cpu.")
        # Slurm may show each task only its own GPU.
        device = torch.device("cuda", self.place.local_rank % found)
        torch.cuda.set_device(device)
        if len(set(self.gather(str(torch.cuda.get_device_properties(device).uuid)))) < self.size:
            raise UserError(
                f"{self.place.launcher} started more processes on a host than it has GPUs. Start one for "
                "each GPU; the global batch stays the same."
            )
        return dataclasses.replace(self, device=device, devices=dist.new_group(backend="nccl"))

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part."""
        return items[self.rank :: self.size]

    def gather_shares(self, share: Sequence[T]) -> list[T]:
        """The reverse of `share`."""
        shares = self.gather(share)
        return [shares[number % self.size][number // self.size] for number in range(sum(map(len, shares)))]

    def gather(self, value: T) -> list[T]:
        """Each process's value."""
        values = [value] * self.size
        if self.size > 1:
            with phase("communication"):
                dist.all_gather_object(values, value, self.hosts)
        return values

    def gather_numbers(self, *numbers: float) -> list[list[float]]:
        """For each number, its value in each process. Faster than `gather`."""
        if self.size == 1:
            return [[number] for number in numbers]
        table = torch.zeros(len(numbers), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(numbers, dtype=torch.float64)
        with phase("communication"):
            dist.all_reduce(table, group=self.hosts)
        return table.tolist()

    def from_first(self, make: Callable[[], T]) -> T:
        """Made by the first process, and copied to the others."""
        box: list[Any] = [make() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.hosts)
        return box[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """Of a tensor on `device`, over the processes. Gradients flow through it."""
        return tensor if self.size == 1 else _Sum.apply(tensor, self.devices)

    def sum_each(self, *tensors: Tensor) -> Sequence[Tensor]:
        """As `sum`, in one exchange."""
        if self.size == 1:
            return tensors
        sums = self.sum(torch.cat([tensor.flatten().to(tensors[0]) for tensor in tensors]))
        parts = sums.split([tensor.numel() for tensor in tensors])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        with phase("communication"):
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None
