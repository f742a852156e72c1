"""Translating the size of a dataset section's batches."""

from statistics import harmonic_mean, mean

from pydantic import PositiveFloat, PositiveInt

from halfstep.compat.nemo_translation import OFF, SWITCHED_OFF, Block

_LHOTSE_KEYS = "batch_duration quadratic_duration bucket_batch_size"


def translate_batches(block: Block, section: str, buckets: int) -> None:
    """`buckets` counts the section's manifests."""
    block.copy(section, {"batch_size": "batch_size"})
    block.ignore(f"{_LHOTSE_KEYS} bucketing_batch_size", SWITCHED_OFF)
    uses_lhotse = block.peek("use_lhotse") not in OFF
    given = [name for name in _LHOTSE_KEYS.split() if block.peek(name) not in OFF]
    if uses_lhotse and (given or block.peek("tarred_audio_filepaths") not in OFF):
        block.take("use_lhotse")
    # NeMo would pass over these without use_lhotse, but they are plainly meant if typed or the only size.
    if not (uses_lhotse or block.peek("batch_size") is None or any(map(block.is_overridden, given))):
        block.ignore(" ".join(given), "use_lhotse is off, so NeMo does not read it either")
    elif "bucket_batch_size" in given:
        _translate_duration_buckets(block, section)
    elif "batch_duration" in given:
        block.copy(section, {"batch_duration": "batch_seconds", "quadratic_duration": "quadratic_seconds"})
    else:
        block.ignore("quadratic_duration", "batch_duration is not set")

    if block.peek("bucketing_batch_size") in OFF:
        return
    if uses_lhotse or buckets < 2:
        block.ignore("bucketing_batch_size", "NeMo reads it only for several manifests, without Lhotse")
    else:
        _translate_manifest_buckets(block, section, buckets)


def _translate_duration_buckets(block: Block, section: str) -> None:
    """Lhotse's buckets hold equal shares of the audio, so the harmonic mean keeps the number of batches."""
    sizes = block.get("bucket_batch_size", list[PositiveInt], [])
    bins = block.get("bucket_duration_bins", list[PositiveFloat | tuple[PositiveFloat, float]], [])
    if not sizes:
        return
    if len(bins) != len(sizes):
        block.refuse("bucket_batch_size", f"it needs {len(sizes)} bucket_duration_bins, one for each size.")
        return
    longest = [bound[0] if isinstance(bound, tuple) else bound for bound in bins]
    edges = sorted(set(longest))
    seconds = harmonic_mean(
        [
            (low + high) / 2 * mean(size for size, edge in zip(sizes, longest, strict=True) if edge == high)
            for low, high in zip([0, *edges], edges, strict=False)
        ]
    )
    translation, seconds = block.translation, max(round(seconds), edges[-1])
    block.put(f"{section}.batch_seconds", seconds, "bucket_batch_size")
    translation.settings.pop(f"{section}.batch_size", None)
    block.overrule("batch_size batch_duration quadratic_duration", "bucket_batch_size takes its place")
    limit = translation.setting(f"{section}.max_duration")
    if limit is None or (isinstance(limit, int | float) and limit > edges[-1]):  # no bucket takes such a clip
        block.put(f"{section}.max_duration", edges[-1], "bucket_duration_bins")
    translation.notes.append(
        f"{block.spelling('bucket_batch_size')} becomes batches of mixed lengths with up to {seconds:,g} s "
        "of audio, about the mean of its buckets"
    )


def _translate_manifest_buckets(block: Block, section: str, buckets: int) -> None:
    sizes = block.get("bucketing_batch_size", PositiveInt | list[PositiveInt], 1)
    if isinstance(sizes, int):  # that of the last bucket, twice that for the one before, and so on
        sizes = [sizes * factor for factor in range(buckets, 0, -1)]
    if len(sizes) != buckets:
        block.refuse(
            "bucketing_batch_size", f"it has {len(sizes)} sizes for {buckets} buckets. Give one each."
        )
        return
    size = round(harmonic_mean(sizes))
    block.overrule("batch_size", "bucketing_batch_size takes its place")
    block.put(f"{section}.batch_size", size, "bucketing_batch_size")
    if f"{section}.batch_size" not in block.translation.flags:
        block.translation.notes.append(
            f"{block.spelling('bucketing_batch_size')} becomes batches of {size:,} clips of mixed lengths, "
            "the harmonic mean of its sizes"
        )
