"""Translating how NeMo's Megatron GPT is spread over devices, and what it recomputes."""

from pydantic import PositiveInt

from halfstep.compat.nemo_translation import OFF, SWITCHED_OFF, Block

_SAME_RESULT = (
    "virtual_pipeline_model_parallel_size sequence_parallel context_parallel_size overlap_p2p_comm "
    "batch_p2p_comm sync_batch_comm ub_tp_comm_overlap ub_tp_comm_overlap_cfg sharp use_tp_pp_dp_mapping "
    "nccl_communicator_config_path gradient_as_bucket_view grad_allreduce_chunk_size_mb grad_div_ar_fusion "
    "fsdp_grad_reduce_dtype fsdp_sharded_checkpoint fsdp_use_orig_params defer_embedding_wgrad_compute "
    "wgrad_deferral_limit num_micro_batches_with_partial_activation_checkpoints "
    "activations_checkpoint_layers_per_pipeline dist_ckpt_format dist_ckpt_load_on_device "
    "dist_ckpt_parallel_save dist_ckpt_parallel_load dist_ckpt_parallel_save_within_dp "
    "dist_ckpt_torch_dist_multiproc dist_ckpt_assume_constant_structure dist_ckpt_parallel_dist_opt "
    "dist_ckpt_load_strictness"
)
_OPTIMIZER_SAME_RESULT = (
    "bucket_cap_mb overlap_grad_sync overlap_param_sync contiguous_grad_buffer contiguous_param_buffer "
    "grad_sync_dtype"
)
_OWN_WAY = "halfstep arranges communication and storage itself, which changes no result"


def translate_layout(root: Block, model: Block) -> None:
    """After the trainer, whose count of all devices becomes that of the model's copies."""
    translation, trainer = model.translation, root.child("trainer pl.trainer")
    sizes = {}
    for kind in ("tensor", "pipeline"):
        sizes[kind] = model.get(name := f"{kind}_model_parallel_size", PositiveInt, 1)
        model.put(f"trainer.{kind}_parallel", sizes[kind], name)
    devices, each = translation.setting("trainer.devices", 1), sizes["tensor"] * sizes["pipeline"]
    if devices > each and devices % each:
        text = f"{devices} devices do not divide into copies of the model on {each} each. Give a multiple."
        trainer.refuse("devices gpus", text)
    elif devices > 0:
        translation.put("trainer.devices", max(devices // each, 1))

    model.ignore("fsdp_sharding_strategy", SWITCHED_OFF)
    if model.get("fsdp", bool, False):
        model.put("trainer.fsdp", True, "fsdp")
        is_hybrid = model.choose("fsdp_sharding_strategy", {"full": False, "grad": False, "hybrid": True})
        if is_hybrid and devices > 0:
            on_host = devices // trainer.get("num_nodes", PositiveInt, 1)
            model.put("trainer.fsdp_devices", max(on_host // sizes["tensor"], 1), "fsdp_sharding_strategy")
    _translate_recomputing(model)
    model.ignore(_SAME_RESULT, _OWN_WAY)
    model.child("optim").ignore(_OPTIMIZER_SAME_RESULT, _OWN_WAY)


def _translate_recomputing(model: Block) -> None:
    granularity, method, layers = (
        f"activations_checkpoint_{name}" for name in ("granularity", "method", "num_layers")
    )
    extent = model.choose(granularity, {"full": "full", "selective": "selective"})
    if extent == "selective":
        model.overrule(f"{granularity} {method} {layers}", "fused attention keeps no scores in any case")
    elif extent or model.peek(method) not in OFF:
        chosen = model.choose(method, {"uniform": "uniform", "block": "block"}, "uniform")
        model.put("trainer.recompute.method", chosen, method)
        model.put("trainer.recompute.layers", model.get(layers, PositiveInt), layers)
    else:
        model.ignore(f"{method} {layers}", SWITCHED_OFF)
