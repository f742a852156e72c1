import pytest

from halfstep.errors import UserError

BUCKETS = "bucket_duration_bins=[10,20] bucket_batch_size=[60,10]"


def in_train(overrides):
    return [f"++model.train_ds.{override}" for override in overrides.split()]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("use_lhotse=true batch_duration=600", {"batch_seconds": 600, "batch_size": 8}),
        ("batch_duration=600 batch_size=null", {"batch_seconds": 600, "batch_size": None}),
        ("use_lhotse=true batch_duration=60 quadratic_duration=15", {"quadratic_seconds": 15}),
        # The buckets' batches hold 5 × 60 and 15 × 10 seconds.
        (f"{BUCKETS} max_duration=40", {"batch_seconds": 200, "batch_size": None, "max_duration": 20}),
        ("bucket_duration_bins=[[10,5],[10,9]] bucket_batch_size=[30,10]", {"batch_seconds": 100}),
        ("manifest_filepath=[[a],[b]] batch_size=1 bucketing_batch_size=[60,20]", {"batch_size": 30}),
        ("manifest_filepath=[[a],[b]] batch_size=1 bucketing_batch_size=3", {"batch_size": 4}),
    ],
)
def test_batches(load, overrides, expected):
    train = load(*in_train(overrides)).config.data.train
    assert {key: getattr(train, key) for key in expected} == expected


def test_lhotse_keys_in_a_file_without_lhotse_have_no_effect(load, nemo_tree):
    nemo_tree["model"]["train_ds"] |= {"batch_duration": 600, "num_buckets": 30}
    loaded = load(text=nemo_tree)
    assert loaded.config.data.train.batch_seconds is None
    assert "use_lhotse is off" in loaded.ignored["model.train_ds.batch_duration"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("bucket_batch_size=[4,2]", "bucket_batch_size: it needs 2 bucket_duration_bins"),
        ("batch_duration=-5", "batch_duration: -5 is not valid"),
        ("max_tps=12", "max_tps: halfstep does not support"),
        ("manifest_filepath=[[a],[b]] bucketing_batch_size=[1,2,3]", "3 sizes for 2 buckets"),
    ],
)
def test_refusals(load, overrides, message):
    with pytest.raises(UserError, match=message):
        load(*in_train(overrides))
