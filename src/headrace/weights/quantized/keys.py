"""The keys that quantisers write to a quantization_config, by what they mean to a reader."""

# These change what the tensors stand for, and are not implemented.
UNIMPLEMENTED = (
    *("rotation", "rotation_config", "rotation_configs", "spinquant_config", "hadamard_config"),
    *("adapter", "moe_sparsity_config", "sub_block_structure", "scale_block_structure", "super_bits"),
)
_READ = """
    quant_method bits w_bit group_size q_group_size sym version format checkpoint_format is_marlin_format dynamic
    model_file_base_name fmt quant_algo weight_block_size packing_format backend data_type extra_config
    config_groups sparsity_config transform_config kv_cache_scheme
"""
_SHOWN_BY_THE_TENSORS = """
    desc_act zero_point lm_head pack_dtype scale_dtype scale_fmt expert_dtype ignore ignored_layers exclude_modules
    modules_to_not_convert modules_to_convert modules_in_block_to_quantize block_name_to_quantize to_quant_block_names
    quantized_layers quantization_status kv_cache_quant_algo static_kv_dtype static_kv_granularity
"""
# Activations are rounded by Headrace's own rule, or not at all.
_OF_ACTIVATIONS = """
    activation_scheme activation_scale_ub act_bits act_data_type act_dynamic act_group_size act_sym
    static_attention_dtype static_attention_granularity attention_input_activations
"""
_OF_THE_RUN_THAT_MADE_IT = """
    damp_percent true_sequential static_groups act_group_aware dataset tokenizer batch_size pad_token_id model_seqlen
    module_name_preceding_first_block cache_block_outputs model_name_or_path meta provider producer autoround_version
    amp iters lr minmax_lr nsamples seqlen gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input global_compression_ratio
"""
_OF_OTHER_ENGINES = """
    use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse fuse_max_seq_len modules_to_fuse
    dequantize run_compressed use_optimized_inference
"""
KNOWN = frozenset(
    [
        *UNIMPLEMENTED,
        *(_READ + _SHOWN_BY_THE_TENSORS + _OF_ACTIVATIONS + _OF_THE_RUN_THAT_MADE_IT + _OF_OTHER_ENGINES).split(),
    ]
)
