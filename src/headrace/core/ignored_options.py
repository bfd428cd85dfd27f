"""vLLM's options that are accepted so that its scripts run, though they change nothing here."""

from headrace.core.log import logger

# With the reason.
IGNORED_OPTIONS = {
    "trust_remote_code": "code from a checkpoint is never run",
    "enable_log_requests": "prompts are never logged",
    "disable_log_requests": "prompts are never logged",
    "enable_chunked_prefill": "prompts are always chunked",
    "disable_log_stats": "no statistics are logged",
    "disable_custom_all_reduce": "there is no custom all-reduce",
    "tokenizer_mode": "there is one tokenizer",
    "max_logprobs": "any number of logprobs may be asked for",
    "cpu_offload_gb": "all the weights are on one kind of device",
    "compilation_config": "torch.compile is not used",
    "cudagraph_capture_sizes": "graphs are captured as they are needed",
    "max_seq_len_to_capture": "graphs are captured as they are needed",
    "attention_backend": "there is one attention kernel",
    "num_scheduler_steps": "async_scheduling hides that time",
    "use_v2_block_manager": "there is one block manager",
    "use_tqdm_on_load": "a slow load always shows its progress",
    "prefix_caching_hash_algo": "prefixes are hashed with BLAKE2",
    "guided_decoding_backend": "llguidance follows all grammars",
    "mm_processor_cache_gb": "encoder_cache_gb sizes the cache of media",
    "disable_mm_preprocessor_cache": "encoder_cache_gb sizes the cache of media",
    "mm_encoder_tp_mode": "a tower is never split",
    "mm_processor_cache_type": "there is one cache of media",
    "enable_prompt_embeds": "LLM always takes prompt_embeds",
    "calculate_kv_scales": "an 8-bit cache scales each token as it is stored",
    "max_parallel_loading_workers": "each rank loads only its own share",
    "max_cpu_loras": "an adapter that loses its slot is read from its files again",
    "fully_sharded_loras": "adapters are split as their matrices are",
    **dict.fromkeys(
        ("cp_kv_cache_interleave_size", "dcp_kv_cache_interleave_size"), "ranks hold spans of 128 tokens in turn"
    ),
    "dcp_comm_backend": "ranks always gather their partial results",
    "block_size": "a cache block always holds 16 tokens",
}
# Fields of structured_outputs_config.
IGNORED_STRUCTURED_FIELDS = {
    "backend": "llguidance follows all grammars",
    "disable_fallback": "llguidance follows all grammars",
    **dict.fromkeys(
        ("reasoning_parser", "reasoning_parser_plugin"), "the chat template shows whether the model reasons"
    ),
}
# Those that only the torch back end uses.
DEVICE_OPTIONS = {
    "enforce_eager": "the CPU back end captures no graphs",
    "gpu_memory_utilization": "kv_cache_tokens sizes the cache",
}
# Those that are accepted only when they ask for nothing.
NEUTRAL_OPTIONS: dict[str, tuple[object, ...]] = {
    "skip_tokenizer_init": (None, False),
    "task": (None, "auto", "generate", "embed", "classify", "score", "reward"),  # the former name of `runner`
}


def note_ignored(name: str, reason: str) -> None:
    logger.info("Ignoring %s: %s.", name, reason)
