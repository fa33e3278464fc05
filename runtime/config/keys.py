"""Every key of a DeepSpeed config, and what dscc does with it. A test holds this against the installed DeepSpeed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kept:
    """Handed to DeepSpeed, or settled by `resolve_config`. `object` stands for any value."""

    kind: type = object


@dataclass(frozen=True)
class Ignored:
    """Dropped with a note, as training is the same without it."""

    why: str
    kind: type = object


@dataclass(frozen=True)
class Unsupported:
    """Dropped with a note when it is off, or has the value `neutral`; else refused."""

    why: str
    neutral: object = False


Rule = Kept | Ignored | Unsupported


def _each(rule: Rule, names: str, section: str = "") -> dict[str, Rule]:
    return {f"{section}.{name}".lstrip("."): rule for name in names.split()}


_REWRITES = Unsupported("it would rewrite the compiled model")
_ROUNDS = Unsupported("it would change the result, by storing or sending values with less precision")
_REMOVED = Unsupported("DeepSpeed has removed it")
_NVME = Ignored("it acts only on offload to NVMe")
_OWN_ADAM = "it needs DeepSpeed's own Adam, which is a C++ build"
_AUTOCAST = Unsupported("a program is compiled for one dtype; for mixed precision set bf16.enabled")
_FP16_ONLY = "it only keeps fp16 gradients from overflowing, as the loss scale does"
_ZERO = "zero_optimization"

_TOP = {
    **_each(Kept(int), "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **_each(Kept(int), "data_parallel_size steps_per_print vocabulary_size"),
    **_each(Kept(float), "gradient_clipping"),
    **_each(Kept(str), "communication_data_type seq_parallel_communication_data_type log_level"),
    **_each(Kept(bool), "wall_clock_breakdown memory_breakdown dump_state disable_python_gc deterministic_mode"),
    **_each(Kept(bool), "disable_allgather dataloader_drop_last use_data_before_expert_parallelism"),
    **_each(Kept(bool), "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"),
    **_each(Kept(dict), "tensorboard wandb comet csv_monitor comms_logger flops_profiler timers"),
    **_each(Ignored("dscc does not use DeepSpeed's checkpoint files"), "checkpoint datastates_ckpt"),
    **_each(_REWRITES, "compile hybrid_engine expert_parallel quantization weight_quantization"),
    **_each(_AUTOCAST, "amp torch_autocast"),
    **_each(_REMOVED, "nebula compression_training quantize_training sparse_gradients eigenvalue sparse_attention"),
    **_each(_REMOVED, "elasticity graph_harvesting curriculum_learning progressive_layer_drop"),
    "activation_checkpointing": Ignored("it acts only on models that call deepspeed.checkpointing"),
    "aio": _NVME,
    "prescale_gradients": Ignored(_FP16_ONLY, bool),
    "gradient_predivide_factor": Ignored(_FP16_ONLY, float),
    "autotuning": Unsupported("it runs trials in place of the training"),
    "data_efficiency": Unsupported("it would drop or reorder tokens"),
    "gradient_allreduce_op": Unsupported("the gradients would grow with dp", neutral="mean"),
    "managed_gradient_accumulation": Unsupported("train_batch accumulates the gradients", neutral=True),
    "sequence_parallel_size": Unsupported("the plan says how the model is split", neutral=1),
}

_OPTIMIZER = {
    **_each(Kept(str), "optimizer.type scheduler.type"),
    **_each(Kept(float), "lr eps weight_decay momentum", "optimizer.params"),
    **_each(Kept(float), "warmup_min_lr warmup_max_lr warmup_min_ratio cos_min_ratio", "scheduler.params"),
    **_each(Kept(int), "warmup_num_steps total_num_steps", "scheduler.params"),
    "optimizer.legacy_fusion": Kept(bool),
    "optimizer.params.betas": Kept(list),
    "optimizer.params.max_grad_norm": Unsupported("DeepSpeed does not read it; set gradient_clipping"),
}

_PRECISION = {
    **_each(Kept(bool), "enabled immediate_grad_update check_grad_overflow", "bf16"),
    **_each(_ROUNDS, "bf16_master_weights_and_grads bf16_optimizer_states", "bf16"),
    **_each(Kept(bool), "enabled auto_cast consecutive_hysteresis", "fp16"),
    **_each(Kept(int), "initial_scale_power loss_scale_window hysteresis", "fp16"),
    **_each(Kept(float), "loss_scale min_loss_scale", "fp16"),
    "fp16.fp16_master_weights_and_grads": _ROUNDS,
    **_each(Kept(str), "grad_accum_dtype param_dtype", "data_types"),
    **_each(Unsupported("buffers keep the dtypes of the model"), "buffer_dtype keep_in_fp32_modules", "data_types"),
}

_ZERO_KEYS = {
    **_each(Kept(int), "stage reduce_bucket_size allgather_bucket_size sub_group_size", _ZERO),
    **_each(Kept(int), "stage3_prefetch_bucket_size stage3_max_live_parameters stage3_max_reuse_distance", _ZERO),
    **_each(Kept(int), "stage3_param_persistence_threshold stage3_model_persistence_threshold", _ZERO),
    **_each(Kept(bool), "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce overlap_comm", _ZERO),
    **_each(Kept(bool), "allgather_partitions round_robin_gradients parameter_alignment enable_sanity_checks", _ZERO),
    **_each(Kept(bool), "ignore_unused_parameters retain_gpu_grad_partition_until_step override_module_apply", _ZERO),
    **_each(Kept(bool), "memory_efficient_linear log_trace_cache_warnings save_muon_momentum_buffer_in_memory", _ZERO),
    **_each(Kept(bool), "load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint", _ZERO),
    **_each(Kept(bool), "stage3_gather_16bit_weights_on_model_save stage3_allgather_sequential", _ZERO),
    **_each(Kept(bool), "stage3_use_all_reduce_for_fetch_params", _ZERO),
    **_each(Ignored("dscc gathers a block at a time"), "leaf_module stage3_module_granularity_threshold", _ZERO),
    **_each(Unsupported(_OWN_ADAM), "zenflow reflow", _ZERO),
    **_each(_ROUNDS, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients", _ZERO),
    **_each(_REMOVED, "legacy_stage1 mics_hierarchical_params_gather zeropp_loco_param", _ZERO),
    f"{_ZERO}.mics_shard_size": Unsupported(_REMOVED.why, neutral=-1),
    f"{_ZERO}.zero_hpz_partition_size": Unsupported("dscc partitions over all of dp", neutral=1),
    f"{_ZERO}.compute_grad_norm": Unsupported("every step reports its gradient norm", neutral=True),
}

_OFFLOAD = {
    **_each(Kept(str), "offload_optimizer.device offload_param.device", _ZERO),
    **_each(Kept(bool), "offload_optimizer.pin_memory offload_param.pin_memory cpu_offload cpu_offload_param", _ZERO),
    **_each(_NVME, "nvme_path buffer_count pipeline_read pipeline_write fast_init", f"{_ZERO}.offload_optimizer"),
    **_each(_NVME, "nvme_path buffer_count buffer_size max_in_cpu", f"{_ZERO}.offload_param"),
    f"{_ZERO}.offload_optimizer.ratio": Unsupported(_OWN_ADAM, neutral=1),
    f"{_ZERO}.offload_optimizer.super_offload": Unsupported(_OWN_ADAM),
    f"{_ZERO}.offload_optimizer.cpuadam_cores_perc": Ignored("it acts only on super_offload"),
    f"{_ZERO}.cpu_offload_use_pin_memory": Ignored("pin_memory in the offload sections has taken its place", bool),
}

_BY_PLAN = Ignored("dscc splits the model, by the plan")
_SPLITS = {
    **_each(Kept(int), "tensor_parallel.autotp_size pipeline.stages"),
    **_each(_BY_PLAN, "dtype tp tp_overlap_comm partition_config preset_model keep_module_on_host", "tensor_parallel"),
    **_each(_BY_PLAN, "vocab_parallel_lm_head vocab_parallel_embedding vocab_parallel_ce_backend", "tensor_parallel"),
    **_each(_BY_PLAN, "injection_policy_tuple kernel_inject", "tensor_parallel"),
    **_each(_BY_PLAN, "partition seed_layers", "pipeline"),
    **_each(Kept(bool), "pipe_partitioned grad_partitioned use_reentrant", "pipeline"),
    "pipeline.activation_checkpoint_interval": Unsupported("DeepSpeed cannot recompute a compiled stage"),
}

RULES: dict[str, Rule] = _TOP | _OPTIMIZER | _PRECISION | _ZERO_KEYS | _OFFLOAD | _SPLITS
SECTIONS = frozenset(key.rpartition(".")[0] for key in RULES) - {""}
OPEN_SECTIONS = frozenset({"optimizer.params", "scheduler.params"})
"""Their keys are the arguments of a class, so those without a rule are kept."""

RENAMED = {
    "bfloat16": "bf16",
    f"{_ZERO}.stage3_gather_fp16_weights_on_model_save": f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
    **{key.replace("stage3_", ""): key for key in RULES if "stage3_" in key},
}
