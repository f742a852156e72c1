"""Models that NeMo saved give the outputs that NeMo recorded."""

import numpy as np
import pytest
from nemo_recordings import recorded_models

import halfstep
from halfstep.kernels import backend
from halfstep.nn.features import MelFeatures


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [backend.in_use(), backend.REFERENCE])
@pytest.mark.parametrize("recorded", recorded_models())
def test_features_log_probs_and_text(recorded, kernels):
    model, arrays = halfstep.load(recorded.path, device="cpu"), recorded.arrays
    clips = recorded.clips
    with backend.forced(kernels):
        for clip, expected in clips.items():
            for output in ("features", "log_probs"):
                actual = getattr(model, output)(expected["audio"])
                np.testing.assert_allclose(actual, arrays[f"{clip}.{output}"], atol=1e-3, rtol=0)
        transcripts = model.transcribe([expected["audio"] for expected in clips.values()])
    assert [each.text.split() for each in transcripts] == [
        expected["text"].split() for expected in clips.values()
    ]


@pytest.mark.parametrize("recorded", recorded_models(["quartznet", "citrinet_bpe"]))
def test_our_window_and_filters_are_those_that_nemo_stored(recorded):
    stored = halfstep.load(recorded.path, device="cpu").network.features
    computed = MelFeatures(stored.config)
    np.testing.assert_allclose(computed.filters, stored.filters, atol=1e-7)
    np.testing.assert_allclose(computed.window, stored.window, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("recorded", recorded_models(["citrinet_bpe", "fastconformer_bpe"]))
def test_a_model_that_is_exported_again_gives_the_recorded_outputs(recorded, tmp_path):
    model = halfstep.load(halfstep.export(recorded.path, tmp_path / "again.nemo"), device="cpu")
    for clip, expected in recorded.clips.items():
        log_probs = model.log_probs(expected["audio"])
        np.testing.assert_allclose(log_probs, recorded.arrays[f"{clip}.log_probs"], atol=1e-3, rtol=0)
        assert model.transcribe(expected["audio"])[0].text.split() == expected["text"].split()
