"""Beam search against exhaustive search, greedy decoding, and itself on other chunks and batches."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from halfstep.data.text.vocabulary import Vocabulary
from halfstep.kernels import backend
from halfstep.kernels.beam_search import Pruning
from halfstep.kernels.cpu import machine
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.scorer import Scorer
from halfstep.nn.weights import initialize
from halfstep.tasks.asr.decoding import Hypothesis
from halfstep.tasks.asr.decoding.beam import CtcBeamDecoder, TransducerBeamDecoder
from halfstep.tasks.asr.decoding.config import DecodingConfig
from halfstep.tasks.asr.decoding.greedy import greedy_decoder
from halfstep.tasks.asr.decoding.kneser_ney import prepare_ngram
from halfstep.tasks.asr.decoding.search import Search
from halfstep.tasks.asr.heads.config import TransducerConfig
from halfstep.tasks.asr.heads.ctc import CtcHead
from halfstep.tasks.asr.heads.transducer import TransducerHead

VOCABULARY = Vocabulary.from_labels(list(" ab"))
BLANK = 3
KINDS = {"ctc": None, "rnnt": (), "tdt": (0, 1, 2)}


@torch.no_grad()
def random_case(kind, seed, length):
    """Returns a head and its frames."""
    generator = torch.Generator().manual_seed(seed)
    if kind == "ctc":
        return CtcHead(4, BLANK, "xavier_uniform"), (
            2 * torch.randn(length, 4, generator=generator)
        ).log_softmax(1)
    config = TransducerConfig(predictor_width=6, joint_width=6, durations=KINDS[kind], activation="tanh")
    initialize(head := TransducerHead(config, 4, BLANK), seed=0)
    for weight in head.parameters():
        weight.copy_(0.7 * torch.randn(weight.shape, generator=generator))
    head.out.bias[BLANK] += 1
    return head.eval(), torch.randn(length, 6, generator=generator)


def search_of(head, **options):
    return Search.of(head, VOCABULARY, DecodingConfig(), options)


def ranked(decoder, frames, chunk=None):
    hypothesis, seen = Hypothesis(), []
    for part in frames.split(chunk or len(frames)):
        decoder.extend([hypothesis], part, PackedLayout([len(part)]))
        assert hypothesis.tokens[: len(seen)] == seen, "a token was taken back"
        seen = hypothesis.tokens[:]
    return decoder.finish(hypothesis)


@torch.no_grad()
def likelihoods(head, frames, longest):
    """Returns ln P of every sequence of up to `longest` tokens: by PyTorch's CTC loss, or by recursion."""
    sequences = [each for n in range(longest + 1) for each in itertools.product(range(BLANK), repeat=n)]
    if isinstance(head, CtcHead):
        batch, targets = frames[:, None].expand(-1, len(sequences), -1), torch.tensor(sum(sequences, ()))
        lengths = [len(frames)] * len(sequences), [len(each) for each in sequences]
        losses = F.ctc_loss(batch, targets, *lengths, blank=BLANK, reduction="none")
        return dict(zip(sequences, (-losses).tolist(), strict=True))
    durations = head.config.durations

    @cache
    def after(tokens):
        state = after(tokens[:-1])[0] if tokens else head.predictor.initial_state(1)
        prediction, state = head.predict(torch.tensor([tokens[-1] if tokens else BLANK]), state)
        logits = head.joint(frames, prediction).double()
        return state, logits[:, : BLANK + 1].softmax(1).tolist(), logits[:, BLANK + 1 :].softmax(1).tolist()

    @cache
    def reaching(tokens, time):
        total = float(not tokens and not time)
        for is_blank in (True, False)[: 1 + (bool(tokens) and time < len(frames))]:
            earlier, symbol = (tokens, BLANK) if is_blank else (tokens[:-1], tokens[-1])
            _, symbols, jumps = after(earlier)
            for index, duration in enumerate(durations or [int(is_blank)]):
                if (start := time - duration) >= 0 and (duration or not is_blank):
                    jump = jumps[start][index] if durations else 1
                    total += reaching(earlier, start) * symbols[start][symbol] * jump
        return total

    return {tokens: math.log(reaching(tokens, len(frames))) for tokens in sequences}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_a_wide_beam_finds_the_likeliest_sequences_and_their_likelihoods(kind, seed):
    head, frames = random_case(kind, seed, 5 if kind == "ctc" else 3)
    exact = likelihoods(head, frames, 5)
    best = sorted(exact, key=exact.get, reverse=True)[:3]
    found = ranked(search_of(head, beam=200, n_best=3).decoder, frames)[:3]
    assert [tuple(each.tokens) for each in found] == best
    assert [each.score for each in found] == pytest.approx([exact[each] for each in best], abs=2e-3)
    assert tuple(ranked(search_of(head, beam=64).decoder, frames)[0].tokens) == best[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm")
    (text := folder / "text.txt").write_text("ab a\nb ab ab\na b\nba ab\nab\n")
    units = {"words": None, "tokens": VOCABULARY}
    return {name: prepare_ngram(text, folder / f"{name}.arpa", each, 3) for name, each in units.items()}


@pytest.mark.parametrize("unit", ["words", "tokens"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_wide_beam_finds_the_best_sum_with_a_language_model_and_phrases(kind, unit, models):
    head, frames = random_case(kind, 4, 5 if kind == "ctc" else 3)
    options = {"lm": models[unit], "lm_weight": 0.7, "length_bonus": 0.4, "boost": {"BA": 2, "a b": 1}}
    decoder = search_of(head, beam=200, **options).decoder
    scorer, exact = decoder._scorer, likelihoods(head, frames, 5)
    for tokens in exact:  # test_ngram.py and test_boosting.py check these scores
        state = scorer.start
        for token in tokens:
            state, score = scorer.advance(state, token)
            exact[tokens] += score
        exact[tokens] += scorer.finish(state)
    [found] = ranked(decoder, frames)
    assert tuple(found.tokens) == max(exact, key=exact.get)
    assert found.score == pytest.approx(max(exact.values()), abs=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_beam_of_one_is_greedy_in_its_tokens_times_and_confidences(kind):
    for seed in range(4):
        head, frames = random_case(kind, seed, 30)
        decoder, first = (CtcBeamDecoder, BLANK) if kind == "ctc" else (TransducerBeamDecoder, head)
        [found], [greedy] = (
            ranked(each, frames) for each in (decoder(first, Scorer(), Pruning(1, 6)), greedy_decoder(head))
        )
        assert (found.tokens, found.starts, found.ends) == (greedy.tokens, greedy.starts, greedy.ends)
        assert found.probabilities == pytest.approx(greedy.probabilities, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_and_batches_change_nothing(kind, models):
    head, frames = random_case(kind, 1, 24)
    for options in ({"n_best": 2}, {"lm": models["words"], "boost": ["ab ba"]}):
        decoder = search_of(head, beam=4, **options).decoder
        whole = ranked(decoder, frames)
        batched = decoder.decode(torch.cat([frames[:7], frames, frames[5:]]), PackedLayout([7, 24, 19]))[1:2]
        for other in (batched, ranked(decoder, frames, 1), ranked(decoder, frames, 9)):
            for ours, theirs in zip(whole, other, strict=False):
                assert (ours.tokens, ours.starts, ours.ends) == (theirs.tokens, theirs.starts, theirs.ends)
                assert ours.score == pytest.approx(theirs.score, abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_input_leaves_few_tokens_pending(kind):
    head, frames = random_case(kind, 2, 150)
    if kind != "ctc":  # or the likeliest text is nearly empty
        head.out.weight.data *= 3
    decoder, hypothesis = search_of(head, beam=4).decoder, Hypothesis()
    decoder.extend([hypothesis], frames, PackedLayout([150]))
    final = len(hypothesis.tokens)
    assert final > 30
    assert len(decoder.finish(hypothesis)[0].tokens) - final < 20


@pytest.mark.parametrize("build", machine.instruction_sets())
def test_the_kernel_equals_its_reference(build, models):
    head, frames = random_case("ctc", 3, 60)
    for options in (
        {"n_best": 3},
        {"lm": models["tokens"]},
        {"lm": models["words"], "boost": ["ab a", "bb"]},
    ):
        decoder = search_of(head, beam=6, **options).decoder
        with backend.forced(build):
            found = ranked(decoder, frames, 25)
        with backend.forced(backend.REFERENCE):
            expected = ranked(decoder, frames, 25)
        assert found == expected
        np.testing.assert_allclose([each.score for each in found], [each.score for each in expected])
