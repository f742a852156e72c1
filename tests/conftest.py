import json
import logging
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, settings
from nemo_recordings import SHARED, needs_shared
from scheduling import WithoutRetries
from warm_python import warm_workers

import halfstep
from halfstep.cli.main import main
from halfstep.startup import collect_less_often

pytest_plugins = ["clip_fixtures", "nemo_fixtures", "text_fixtures"]
collect_less_often()
if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the runs that tests hang up on would go on.
settings.register_profile(
    "halfstep", max_examples=30, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("halfstep")


def pytest_xdist_make_scheduler(config, log):
    return WithoutRetries(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests that are marked `large`")


def pytest_collection_modifyitems(config, items):
    """Deselects large tests unless --large is given. A default for -m would be lost to any other -m."""
    if not config.getoption("large"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("large")])
        items[:] = [item for item in items if not item.get_closest_marker("large")]


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("cuda"):
        import torch

        if torch.cuda.device_count() < (wanted := marker.kwargs.get("gpus", 1)):
            pytest.skip("needs a GPU" if wanted == 1 else f"needs {wanted} GPUs")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Peaks that are measured beside other tests must not reach the user's cache. Models may come from it."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(home / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """Real speech and NeMo's recorded outputs, which are not part of the repository."""
    if not (SHARED / "nemo").is_dir():
        pytest.skip(needs_shared.kwargs["reason"])
    return SHARED


@pytest.fixture(scope="session")
def nemo_python():
    """The path of a Python that has NeMo, for tests that are marked `large`."""
    if not os.environ.get("NEMO_PYTHON"):
        pytest.skip("set NEMO_PYTHON to a Python that has NeMo")
    return os.environ["NEMO_PYTHON"]


@pytest.fixture(scope="session")
def hub_model():
    """`hub_model(name)` returns the folder of a model from Hugging Face, and skips if that is unreachable.

    It downloads the configs, the tokenizer and the safetensors weights, or else the files that match `files`.
    """
    import huggingface_hub

    def download(name, files=("*.json", "*.txt", "*.jinja", "*.model", "*.safetensors")):
        try:
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(files)))
        except Exception as error:  # the HTTP library, and so the error's type, varies with the version
            pytest.skip(f"needs {name} from Hugging Face ({type(error).__name__})")

    return download


@pytest.fixture
def forked_workers():
    """Makes a run on several devices start its processes as forks of a warm one."""
    with warm_workers():
        yield


@pytest.fixture
def said(caplog):
    """Everything that halfstep notes or warns of during the test, as `said.text`."""
    logger = logging.getLogger("halfstep")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["halfstep", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run


TINY_CONFIG = """
task: ctc
model:
  features: {mels: 20}
  encoder:
    blocks:
      - {channels: 32, kernel: 5, stride: 2}
      - {channels: 32, kernel: 7, repeat: 2, separable: true, residual: input, dropout: 0.1,
         squeeze_excite: 4}
data:
  train: {batch_size: 4}
augment:
  masks: {freq_masks: 1, freq_width: 3, time_masks: 1, time_width: 0.05}
  speed: {}
optimizer: {name: adamw, lr: 0.01}
schedule: {name: cosine, warmup_steps: 2}
trainer: {max_steps: 8, log_every: 1, profile_step: 0, precision: fp32, device: cpu}
"""


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """A language of three letters, each a tone: 22 training and 7 validation clips, and a tiny config."""
    folder, rng = tmp_path_factory.mktemp("tones"), np.random.default_rng(0)
    pitches, time = {"a": 400, "b": 1100, "c": 2600}, np.arange(1600) / 16000
    for split, count in {"train": 22, "val": 7}.items():
        with (folder / f"{split}.json").open("w") as manifest:
            for number in range(count):
                text = "".join(rng.choice(list(pitches), rng.integers(3, 8)))
                letters = [np.pad(np.sin(2 * np.pi * pitches[letter] * time), 500) for letter in text]
                wave = 0.3 * np.concatenate(letters)
                soundfile.write(
                    folder / f"{split}{number}.wav", wave + rng.normal(0, 0.003, len(wave)), 16000
                )
                record = {
                    "audio_filepath": f"{split}{number}.wav",
                    "duration": len(wave) / 16000,
                    "text": text,
                }
                print(json.dumps(record), file=manifest)
    (folder / "tiny.yaml").write_text(TINY_CONFIG)
    return folder


@pytest.fixture
def train(tones, tmp_path):
    """Trains the tiny config on the tones, by default into the same folder each time."""

    def run(*overrides, out="run", **flags):
        flags = {"train": tones / "train.json", "val": tones / "val.json", "out": tmp_path / out, **flags}
        return halfstep.train(tones / "tiny.yaml", overrides, **flags)

    return run


@pytest.fixture(scope="session")
def trained(tones, tmp_path_factory):
    """A finished run that has learned the tones."""
    data = {"train": tones / "train.json", "val": tones / "val.json"}
    out = tmp_path_factory.mktemp("trained")
    return halfstep.train(tones / "tiny.yaml", ["trainer.val_every_steps=50"], **data, out=out, max_steps=150)
