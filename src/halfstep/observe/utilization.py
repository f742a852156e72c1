"""How much of a device's peak a run uses, and how much more it computes than the model needs."""

import torch

from halfstep.observe.peak import Peak, device_peak, raise_peak
from halfstep.observe.profile import Profile


class Utilization:
    def __init__(self, device: torch.device, dtype: torch.dtype, is_wanted: bool = True) -> None:
        self._device, self._dtype = device, dtype
        self.peak = device_peak(device, dtype) if is_wanted else Peak(None, "")
        self._recomputed_share: float | None = None
        self._padding_share = 0.0

    def learn_from(self, profile: Profile, needed_flops: float) -> None:
        if needed_flops:
            self._recomputed_share = profile.recomputed_flops / needed_flops
            self._padding_share = profile.padding_share(needed_flops)

    def metrics(self, tflops: float) -> dict[str, float]:
        """`tflops` is one device's."""
        if self.peak.flops and tflops * 1e12 > self.peak.flops:
            self.peak = raise_peak(self._device, self._dtype, tflops * 1e12)
        metrics = {"mfu": tflops * 1e12 / self.peak.flops} if self.peak.flops else {}
        if self._recomputed_share is not None:
            metrics |= {
                "recomputed_tflops": tflops * self._recomputed_share,
                "padding_share": self._padding_share,
            }
        return metrics

    def describe(self, tflops: float) -> str:
        mfu, text = self.metrics(tflops).get("mfu"), f"{tflops:.3g} TFLOPS for each device"
        if mfu is None or self.peak.flops is None:
            return f"{text}; no MFU, as {self.peak.source}"
        return f"{text}, MFU {mfu:.1%} of {self.peak.flops / 1e12:.3g} TFLOPS, {self.peak.source}"
