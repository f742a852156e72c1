"""Locates each process's shard of a weight, and scatters and gathers shards through the first process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep.engine.distributed.mesh import Mesh, MeshCoordinate
from halfstep.engine.distributed.world import World
from halfstep.nn.parallel import ParallelPlan


@dataclass(frozen=True)
class Placement:
    """Describes how one weight is sharded over the mesh."""

    mesh: Mesh
    shape: tuple[int, ...]
    tp_dim: int | None
    stages: tuple[int, ...]
    """The pipeline stages that hold the weight. A tied embedding is on the first and the last."""

    @property
    def tp_shape(self) -> list[int]:
        tp = self.mesh.tp
        return [-(-size // tp) if dim == self.tp_dim else size for dim, size in enumerate(self.shape)]

    def region(self, coordinate: MeshCoordinate) -> tuple[slice, ...]:
        """Returns a shard's index, which may run past the end. FSDP splits rows like `torch.chunk`."""
        sizes = self.tp_shape
        starts = [coordinate.tp * size if dim == self.tp_dim else 0 for dim, size in enumerate(sizes)]
        rows = -(-sizes[0] // self.mesh.fsdp)
        skipped = min(coordinate.fsdp * rows, sizes[0])
        starts[0], sizes[0] = starts[0] + skipped, min(rows, sizes[0] - skipped)
        return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))

    def is_primary(self, coordinate: MeshCoordinate) -> bool:
        """Returns whether this is the one copy of a shard that is saved and counts in the gradient norm."""
        is_duplicate = coordinate.dp or (self.tp_dim is None and coordinate.tp)
        return coordinate.pp == self.stages[0] and not is_duplicate


def placements(model: nn.Module, parallel_plan: ParallelPlan, mesh: Mesh) -> dict[str, Placement]:
    """Returns the placement of each weight of a model that is not yet sharded."""
    layers = getattr(model, parallel_plan.layers)
    parts = [(getattr(model, parallel_plan.first), 0), (getattr(model, parallel_plan.last), mesh.pp - 1)]
    parts += [(layers[n], stage) for stage in range(mesh.pp) for n in mesh.layers_of(stage, len(layers))]
    stages: dict[Tensor, set[int]] = {}
    for part, stage in parts:
        for weight in part.parameters():
            stages.setdefault(weight, set()).add(stage)
    return {
        name: Placement(
            mesh,
            tuple(weight.shape),
            next(
                (dim for pattern, dim in parallel_plan.shard_dims.items() if fnmatchcase(name, pattern)), None
            ),
            tuple(sorted(stages[weight])),
        )
        for name, weight in model.named_parameters()
    }


def _unpadded(local: Tensor, part: Tensor) -> Tensor:
    """Returns a view of the shard without its padding."""
    return local[tuple(map(slice, part.shape))]


def _parts(
    whole: Tensor, placement: Placement, wanted: Callable[[MeshCoordinate], bool]
) -> Iterator[tuple[int, Tensor]]:
    for rank in range(placement.mesh.size):
        coordinate = placement.mesh.coordinate(rank)
        if wanted(coordinate) and (part := whole[placement.region(coordinate)]).numel():
            yield rank, part


def take_shard(whole: Tensor, placement: Placement, coordinate: MeshCoordinate, local: Tensor) -> None:
    part = whole[placement.region(coordinate)]
    _unpadded(local.zero_(), part).copy_(part)


def scatter(
    read: Callable[[], Tensor], placement: Placement, local: Tensor | None, dtype: torch.dtype, world: World
) -> None:
    """Fills every process's shard from a tensor that only the first process reads."""
    whole = read() if world.is_first else torch.empty(placement.shape, device="meta")
    if local is not None:
        local.zero_()
    for rank, part in _parts(whole, placement, lambda at: at.pp in placement.stages and not at.dp):
        if rank == world.rank and local is not None:
            if rank:
                dist.recv(part := torch.empty(part.shape, dtype=dtype), 0, world.cpu_group)
            _unpadded(local, part).copy_(part)
        elif world.is_first:
            dist.send(part.to(dtype).contiguous(), rank, world.cpu_group)
    if local is not None and local.numel() and (copies := world.groups.get("dp")):
        dist.broadcast(local, group=copies, group_src=0)


def gather(placement: Placement, local: Tensor | None, dtype: torch.dtype, world: World) -> Tensor:
    """Returns the unsharded tensor on the first process's CPU, and a meta tensor in the other processes."""
    whole = torch.empty(placement.shape, dtype=dtype, device="cpu" if world.is_first else "meta")
    for rank, part in _parts(whole, placement, placement.is_primary):
        if rank == world.rank and local is not None:
            if rank:
                dist.send(_unpadded(local, part).cpu().contiguous(), 0, world.cpu_group)
            else:
                part.copy_(_unpadded(local, part))
        elif world.is_first:
            dist.recv(received := torch.empty(part.shape, dtype=dtype), rank, world.cpu_group)
            part.copy_(received)
    return whole


def apply_to_whole(
    function: Callable[[Tensor], Tensor], placement: Placement, local: Tensor, world: World
) -> Tensor:
    """Returns this process's shard of the function of the unsharded tensor, which each holder computes."""
    whole, result = local.new_zeros(placement.shape), torch.empty_like(local)
    part = whole[placement.region(world.coordinate)]
    part.copy_(_unpadded(local, part))
    for axis in ("fsdp", "tp")[: 1 + (placement.tp_dim is not None)]:
        if getattr(placement.mesh, axis) > 1:
            dist.all_reduce(whole, group=world.groups[axis])
    take_shard(function(whole), placement, world.coordinate, result)
    return result
