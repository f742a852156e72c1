import pytest
from helpers import metric_rows

import halfstep
from halfstep.config.document import lookup
from halfstep.formats.configs import load_config

TINY = [
    "model.num_layers=1",
    "model.hidden_size=24",
    "model.ffn_hidden_size=32",
    "model.max_position_embeddings=8",
]


@pytest.fixture
def nemo(shared):
    return lambda year: shared / f"nemo/configs/nvidia/megatron_gpt_{year}.yaml"


@pytest.mark.slow
@pytest.mark.parametrize(("year", "batch", "optimizer"), [(2021, 4, "adam"), (2024, 8, "adamw")])
def test_the_configs_work_unedited(nemo, said, year, batch, optimizer):
    found, config = halfstep.check(nemo(year)), load_config(nemo(year)).config
    # GPT-2's 124,439,808, with 47 more tokens and 512 fewer positions.
    assert (found.problems, found.parameters, found.global_batch) == ([], 124_439_808 - 465 * 768, batch)
    assert not any("no such setting" in reason for reason in found.ignored.values())
    assert ("sequences are cut to 512 tokens" in said.text) == (year == 2021)
    assert (config.optimizer.name, config.optimizer.decay_vectors, config.trainer.loss_scale) == (
        optimizer,
        False,
        2**32,
    )
    assert (config.model.attention_dropout, config.data.split, config.seed) == (0.1, (900, 50, 50), 1234)


@pytest.mark.slow
def test_a_loss_scale_of_two_to_the_32_settles_and_restore_from_path_starts_there(
    nemo, train_gpt, texts, said
):
    settings = [*TINY, f"model.data.data_prefix=[.5,{texts / 'text.txt'},.5,{texts / 'lines.jsonl'}]"]
    settings += ["exp_manager.create_wandb_logger=false", "trainer.limit_test_batches=1"]
    flags = {"config": nemo(2021), "train": None, "log_every": 1, "profile_step": 0, "max_steps": 2}
    run = train_gpt(*settings, tokenizer="characters", precision="fp16", **flags)
    row = metric_rows(run.folder)[0]
    assert row["skipped_steps"] == 0 and 2**10 < row["loss_scale"] < 2**24 and "not finite" not in said.text
    again = train_gpt(
        *settings,
        f"restore_from_path={run.model}",
        "model.optim.lr=0",
        "model.optim.sched.min_lr=0",
        out="again",
        **flags,
    )
    assert again.metrics["test_loss"] == pytest.approx(run.metrics["test_loss"])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "position_embedding_type=rope rotary_percentage=0.5 normalization=rmsnorm activation=fast-swiglu",
            {"model.rotary.share": 0.5, "model.norm": "rms", "model.activation": "swiglu"},
        ),
        ("num_query_groups=4 openai_gelu=true", {"model.groups": 4, "model.activation": "gelu_tanh"}),
        (
            "encoder_seq_length=64 do_layer_norm_weight_decay=true",
            {"model.context": 64, "optimizer.decay_vectors": True},
        ),
        (
            "data.splits_string='98,2' data.eod_mask_loss=true",
            {"data.split": [98, 2, 0], "data.mask_ends": True},
        ),
        (
            "data.data_prefix={train:[1.0,a],validation:b}",
            {"data.train.sources": ["1.0", "a"], "data.val.sources": ["b"], "data.split": [1, 0, 0]},
        ),
        ("tokenizer.vocab_file=v.json tokenizer.merge_file=m.txt", {"tokenizer": "v.json,m.txt"}),
        ("tokenizer.library=sentencepiece tokenizer.model=t.model", {"tokenizer": "t.model"}),
        ("tokenizer.library=huggingface tokenizer.type=a/b", {"tokenizer": "a/b"}),
        (
            "tensor_model_parallel_size=2 pipeline_model_parallel_size=4 "
            "fsdp=true fsdp_sharding_strategy=hybrid",
            {
                "trainer.devices": 2,
                "trainer.tensor_parallel": 2,
                "trainer.pipeline_parallel": 4,
                "trainer.fsdp_devices": 4,
            },
        ),
        (
            "activations_checkpoint_granularity=full activations_checkpoint_method=block",
            {"trainer.recompute": {"method": "block", "layers": 1}},
        ),
        ("activations_checkpoint_granularity=selective", {"trainer.recompute": None}),
        ("optim.name=distributed_fused_adam optim.bucket_cap_mb=9", {"optimizer.name": "adamw"}),
    ],
)
def test_overrides_reach_their_settings(nemo, overrides, expected):
    typed = ["trainer.devices=8", "trainer.num_nodes=2", *(f"model.{each}" for each in overrides.split())]
    values = load_config(nemo(2024), typed).config.model_dump(mode="json")
    assert {key: lookup(values, key) for key in expected} == expected


@pytest.mark.parametrize(
    "override",
    [
        "model.position_embedding_type=alibi",
        "model.transformer_block_type=post_ln",
        "model.rampup_batch_size=[3,2,100]",
        "model.normalize_attention_scores=false",
        "model.tokenizer.library=tabular",
        "model.data.data_prefix=[1,a,2]",
        "model.data.splits_string=0,1,1",
        "model.num_layer=2",
    ],
)
def test_what_is_not_supported_is_refused_by_its_key(nemo, override):
    (problem,) = halfstep.check(nemo(2024), [override]).problems
    assert override.partition("=")[0] in problem


@pytest.mark.slow
def test_what_is_not_built_is_named_with_its_cost_and_the_rest_is_counted(nemo, command, said):
    overrides = [
        "model.fp8=true",
        "+model.context_parallel_size=2",
        "model.optim.name=distributed_fused_adam",
    ]
    out = command("check", nemo(2024), *overrides, "--hardware", "h100")[1]
    shown = out.partition("keys without effect here:")[2].partition("of no consequence")[0]
    assert "half of an H100's fp8 peak" in shown and "no context parallelism" in shown
    assert shown.count("\n") < 15 and "under FSDP, which shards its state" in said.text
