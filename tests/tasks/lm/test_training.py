import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, metric_rows, weights_of

import halfstep
from halfstep.errors import UserError
from halfstep.tasks.lm.prepare import prepare_tokens


def test_it_learns_and_counts_what_it_consumed(counter):
    row = metric_rows(counter.folder)[-1]
    assert (row["consumed_samples"], row["consumed_tokens"]) == (150 * 16, 150 * 16 * 16)
    assert row["tokens_per_second"] > 0 and row["tflops"] > 0 and counter.metrics["val_loss"] < 0.4
    assert counter.metrics["val_perplexity"] == pytest.approx(math.exp(counter.metrics["val_loss"]))


def test_a_resumed_run_on_a_blend_equals_an_unbroken_one(train_gpt, texts):
    data = {"train": f"0.3,{texts / 'text.txt'},0.7,{texts / 'lines.jsonl'}"}
    train_gpt(max_steps=2, **data)
    resumed = train_gpt(max_steps=4, **data)
    assert_same_weights(resumed.model, train_gpt(max_steps=4, out="unbroken", **data).model)


def test_prepared_tokens_and_other_micro_batches_give_the_same_run(train_gpt, texts, tmp_path):
    store = prepare_tokens(texts / "text.txt", tmp_path / "store", str(texts / "pieces.model"))
    first = train_gpt(tokenizer=texts / "pieces.model", batch_size=5)
    second = train_gpt("data.train.global_batch=5", train=store, batch_size=2, out="second")
    losses = [[row["loss"] for row in metric_rows(run.folder)] for run in (first, second)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and second.global_batch == 5
    with pytest.raises(UserError, match="prepared with another tokenizer"):
        train_gpt(train=store, tokenizer=texts / "tokenizer.json", out="third")
    with pytest.raises(UserError, match="trained with another tokenizer"):
        train_gpt(tokenizer=texts / "tokenizer.json", batch_size=5, max_steps=4)


def test_biases_and_norms_are_not_decayed(train_gpt):
    plain, decayed = (
        weights_of(
            train_gpt(f"optimizer.weight_decay={decay}", max_steps=1, init=start, out=str(decay)).model
        )
        for start in [train_gpt().model]
        for decay in (0, 10)
    )
    assert all(torch.equal(plain[name], weight) == (weight.ndim == 1) for name, weight in decayed.items())


def test_a_validation_shorter_than_a_sequence_counts_and_equals_evaluate(train_gpt, tmp_path):
    (tmp_path / "short.txt").write_text("one two")
    run = train_gpt(
        "output.model=best", "trainer.val_every_steps=1", "optimizer.lr=0.3", val=tmp_path / "short.txt"
    )
    scores = halfstep.load(run.folder).evaluate(tmp_path / "short.txt")
    best = min(row["val_loss"] for row in metric_rows(run.folder, "val_loss"))
    assert scores["tokens"] == 6 and scores["loss"] == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a" * 9, "has 9 tokens for training, and one sequence needs 17"),
        ("a" * 18, "2 tokens for validation"),
    ],
)
def test_too_little_text_is_reported_in_tokens(train_gpt, tmp_path, text, message):
    (tmp_path / "short.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        train_gpt(train=tmp_path / "short.txt")


def test_fine_tuning_keeps_the_architecture_and_resumes_without_its_start(train_gpt, counter, tmp_path, said):
    start = shutil.copytree(counter.model, tmp_path / "start")
    settings = ["model={layers: 1, dropout: 0.01, context: 8}", "optimizer.lr=1e-4"]
    train_gpt(*settings, init=start)
    shutil.rmtree(start)
    run = train_gpt(*settings, max_steps=4)
    saved = json.loads((run.model / "config.json").read_text())["model"]
    assert (saved["layers"], saved["context"], saved["dropout"]) == (2, 16, 0.01)
    assert "model.layers: 2, not 1" in said.text and "sequences of 8 tokens" in said.text
    assert metric_rows(run.folder)[0]["loss"] < 1.5


def test_the_recipe_keeps_to_nanogpts_budget(texts):
    found = halfstep.check("shakespeare", train=texts / "text.txt")
    assert (found.problems, found.steps, found.global_batch) == ([], 2000, 12) and found.parameters < 804_096


def test_flags_of_the_other_kind_of_model_are_refused(train_gpt):
    with pytest.raises(UserError, match="--new-vocabulary does not apply"):
        train_gpt(new_vocabulary=True)


def test_the_first_formats_of_a_store_and_a_run_still_open(tmp_path, monkeypatch, said):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "released/v2/language", tmp_path / "old"))
    assert halfstep.load("run").evaluate("tokens") == pytest.approx(
        json.loads(Path("expected.json").read_text())
    )
    assert halfstep.train("run/config.yaml", out="run", max_steps=3).steps == 3
    assert "resuming after step 2" in said.text and "differ" not in said.text and "changed" not in said.text
