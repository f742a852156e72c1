"""Translating the waveform augmentation of a dataset section."""

from halfstep.compat.nemo_translation import OFF, SWITCHED_OFF, Block

_REFUSED = {
    "noise_path perturb_speed rir_enabled lowpass_enabled compression_enabled clipping_enabled db_norm": (
        "Lhotse's augmentation"
    ),
}
_SPEED_KEYS = {"prob": "probability", "min_speed_rate": "min_stretch", "max_speed_rate": "max_stretch"}


def translate_augmentation(split: Block, *, is_training: bool) -> None:
    split.refuse_if_on(_REFUSED)
    augmentor = split.child("augmentor")
    for name in augmentor.names():
        if augmentor.peek(name) in OFF or augmentor.peek(f"{name}.prob") == 0:
            augmentor.ignore(name, SWITCHED_OFF)
        elif not is_training:
            augmentor.refuse_if_on({name: "augmenting the clips that are scored"})
        elif name == "speed":
            _translate_speed(augmentor.child(name))
        else:
            augmentor.refuse_if_on({name: "this augmentor, only `speed`"})


def _translate_speed(speed: Block) -> None:
    speed.copy("augment.speed", _SPEED_KEYS)
    speed.put("augment.speed.choices", max(speed.get("num_rates", int, 5), 0), "num_rates")
    speed.ignore("sr", "clips are stretched at the model's sample rate")
    speed.ignore("resample_type", "halfstep has one resampler")
    speed.ignore("rng", "random draws follow the run's seed")
