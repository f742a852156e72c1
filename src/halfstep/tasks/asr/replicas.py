"""Running batches of audio through replicas of a network, one on each device."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from queue import SimpleQueue
from typing import TypeVar

import torch
from torch import Tensor

from halfstep.data.audio.decoders import Samples
from halfstep.data.loader import prefetched
from halfstep.kernels.devices import fast_fp32
from halfstep.messages import counted, note, warn
from halfstep.tasks.asr.heads.config import HeadName
from halfstep.tasks.asr.model import AsrNetwork

Batch = TypeVar("Batch")


def replicas_of(network: AsrNetwork, device: torch.device, wanted: int) -> list[AsrNetwork]:
    """Copies a network from `device` to other GPUs, so that `wanted` devices have one."""
    if device.type != "cuda":
        if wanted > 1:
            note(f"one process already uses all the cores of a CPU, so {wanted} devices run as one.")
        return []
    if wanted > (found := torch.cuda.device_count()):
        note(f"{wanted} devices were asked for, but PyTorch finds {counted(found, 'GPU')}.")
    others = [index for index in range(found) if index != device.index]
    return [copy.deepcopy(network).to(torch.device("cuda", index)) for index in others[: wanted - 1]]


def have_nan(tensors: Sequence[Tensor]) -> list[bool]:
    """Reads a device only once for all the tensors. A maximum is NaN if any value is."""
    peaks = [each.amax() if len(each) else each.new_zeros(()) for each in tensors]
    return torch.stack(peaks).isnan().tolist() if peaks else []


class Replicas:
    def __init__(self, networks: Sequence[AsrNetwork], dtype: torch.dtype) -> None:
        self.device, self._dtype = next(networks[0].parameters()).device, dtype
        self.threads = len(networks) if self.device.type == "cuda" else 0
        """Each GPU has its own, so that it encodes the next batch while the caller decodes this one."""
        self._idle: SimpleQueue[AsrNetwork] = SimpleQueue()
        for network in networks:
            self._idle.put(network.eval())
        self._overflow_warning = threading.Lock()

    def run(
        self, batches: Iterable[Batch], waves_of: Callable[[Batch], list[Samples]], head: HeadName | None
    ) -> Iterator[tuple[Batch, list[Tensor]]]:
        """Yields each batch, in order, with the head's frames for each of its clips, on the first device.
        Without a head, those are the encoder's.

        A batch goes whole to whichever device is idle, so the number of devices changes no result.
        """

        def run_one(batch: Batch) -> tuple[Batch, list[Tensor]]:
            waves, network = waves_of(batch), self._idle.get()
            try:
                return batch, self._outputs(network, waves, head) if waves else []
            finally:
                self._idle.put(network)

        return prefetched(run_one, batches, self.threads, ahead=2 * self.threads)

    def _outputs(self, network: AsrNetwork, waves: list[Samples], head: HeadName | None) -> list[Tensor]:
        # A CPU library's rounding depends on the batch, and in 16 bits that changes words.
        is_unbatched = self._dtype.itemsize == 2 and self.device.type == "cpu"
        batches = [[wave] for wave in waves] if is_unbatched else [waves]
        outputs = [frames for batch in batches for frames in _forward(network, batch, self._dtype, head)]
        for index, has_nan in enumerate(have_nan(outputs) if self._dtype.itemsize == 2 else ()):
            # Only this clip is run again, so that it has no effect on the others.
            if has_nan:
                if self._overflow_warning.acquire(blocking=False):
                    warn(
                        "the model overflows in 16 bits. Where it does, it runs again in fp32; if that is "
                        "often, --precision fp32 is faster."
                    )
                [outputs[index]] = _forward(network, [waves[index]], torch.float32, head)
        return [frames.to(self.device) for frames in outputs]


@torch.no_grad()
def _forward(
    network: AsrNetwork, waves: list[Samples], dtype: torch.dtype, head: HeadName | None
) -> list[Tensor]:
    device = next(network.parameters()).device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), fast_fp32(device):
        features, layout = network.features.packed([torch.from_numpy(wave) for wave in waves])
        encoded, layout = network.encode(features, layout, dtype)
        return layout.split(network.heads[head](encoded) if head else encoded)
