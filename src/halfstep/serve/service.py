"""What all requests share: the model's thread, its batches, the limits and the metrics."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from torch import Tensor

from halfstep.serve.errors import ApiError
from halfstep.tasks.asr.longform import Window
from halfstep.tasks.asr.pipeline import Decoding, Options, Pipeline
from halfstep.tasks.asr.reader import AudioChunk

Result = TypeVar("Result")
_DECODED_TOGETHER = 6


@dataclass(frozen=True)
class Limits:
    upload_bytes: int
    audio_seconds: float
    requests: int
    idle_seconds: float


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("halfstep_requests", "Uploads, by status.", ["status"], registry=registry)
        self.seconds = Histogram(
            "halfstep_request_seconds",
            "The time to answer an upload.",
            buckets=[0.05 * 2**n for n in range(14)],
            registry=registry,
        )
        self.audio = Counter("halfstep_audio_seconds", "The audio that was transcribed.", registry=registry)
        self.active = Gauge("halfstep_active_requests", "Uploads and live sessions.", registry=registry)
        self.batches = Histogram(
            "halfstep_batch_size", "Windows in a batch.", buckets=[2**n for n in range(7)], registry=registry
        )


class _Job(NamedTuple):
    decoding: Decoding
    chunk: AudioChunk
    done: asyncio.Future[None]


_Encoded = tuple[_Job, list[Tensor]]


class Service:
    """A request has one window in the queue at a time, so a long upload takes turns with short ones."""

    def __init__(
        self, model: str, pipeline: Pipeline, options: Options, latency: float, limits: Limits
    ) -> None:
        # A path would tell clients about this machine's folders.
        self.name = Path(model).absolute().name if Path(model).exists() else model
        self.pipeline, self.options, self.latency, self.limits = pipeline, options, latency, limits
        self.metrics, self._active = Metrics(), 0
        self._thread = ThreadPoolExecutor(1, "halfstep-model")
        self._queue = asyncio.Queue[_Job]()

    @contextmanager
    def slot(self) -> Iterator[None]:
        if self._active >= self.limits.requests:
            message = f"the server is at its limit of {self.limits.requests} requests. Try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._active += 1
        try:
            with self.metrics.active.track_inprogress():
                yield
        finally:
            self._active -= 1

    def check_duration(self, seconds: float) -> None:
        if seconds > (most := self.limits.audio_seconds):
            message = f"the audio is longer than {most:,g} s, the server's limit. Send it in parts."
            raise ApiError(413, message, "audio_too_long")

    async def options_with(self, phrases: list[str]) -> Options:
        if not phrases:
            return self.options
        return replace(
            self.options, searches=[await asyncio.to_thread(self.options.searches[0].with_phrases, phrases)]
        )

    async def run(self, work: Callable[[], Result]) -> Result:
        """Runs work that needs the model, between two batches."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def warm_up(self) -> None:
        await self.run(
            lambda: self.pipeline.encode([np.zeros(self.pipeline.sample_rate, np.float32)], self.options.head)
        )

    async def advance(self, decoding: Decoding, chunk: AudioChunk) -> None:
        self._queue.put_nowait(job := _Job(decoding, chunk, asyncio.get_running_loop().create_future()))
        await job.done

    async def run_batches(self) -> None:
        """A step of a transducer's decoder costs nearly the same for one window as for many. So windows that
        arrive while others are encoded join them, up to a number that keeps the first from waiting long."""
        while True:
            encoded = await self._encode_batch([await self._queue.get()])
            while (
                self.options.head == "transducer"
                and len(encoded) < _DECODED_TOGETHER
                and not self._queue.empty()
            ):
                encoded += await self._encode_batch([])
            if encoded:
                self._finish([job for job, _ in encoded], await self.run(partial(self._decode, encoded)))

    async def _encode_batch(self, jobs: list[_Job]) -> list[_Encoded]:
        while not self._queue.empty() and not self._is_full(jobs):
            jobs.append(self._queue.get_nowait())
        if not (jobs := [job for job in jobs if not job.done.cancelled()]):
            return []
        self.metrics.batches.observe(len(jobs))
        results = list(zip(jobs, await self.run(lambda: self._encode(jobs)), strict=True))
        for job, result in results:
            if isinstance(result, Exception):
                self._finish([job], result)
        return [(job, result) for job, result in results if not isinstance(result, Exception)]

    @staticmethod
    def _finish(jobs: list[_Job], error: Exception | None) -> None:
        for job in jobs:
            if not job.done.cancelled():
                job.done.set_exception(error) if error else job.done.set_result(None)

    def _is_full(self, jobs: list[_Job]) -> bool:
        samples = sum(len(job.chunk.window.samples) for job in jobs if isinstance(job.chunk.window, Window))
        return len(jobs) >= self.options.batch_size or samples >= self.pipeline.batch_samples

    def _encode(self, jobs: list[_Job]) -> list[list[Tensor] | Exception]:
        """Returns each job's frames or error. A batch that cannot be encoded is tried one job at a time."""
        try:
            batches = self.pipeline.encode_chunks([job.chunk for job in jobs], len(jobs), self.options.head)
            outputs = iter([frames for _, batch in batches for frames in batch])
        except Exception as error:
            return [each for job in jobs for each in self._encode([job])] if len(jobs) > 1 else [error]
        return [[next(outputs)] if isinstance(job.chunk.window, Window) else [] for job in jobs]

    def _decode(self, encoded: list[_Encoded]) -> Exception | None:
        jobs, outputs = [job for job, _ in encoded], [frames for _, own in encoded for frames in own]
        try:
            self.pipeline.advance([job.decoding for job in jobs], [job.chunk for job in jobs], outputs)
        except Exception as error:
            return error
        return None
