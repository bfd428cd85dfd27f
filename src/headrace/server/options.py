"""The server's own options."""

import json
import os
from dataclasses import dataclass
from typing import Any

from headrace.core.checks import Checker
from headrace.core.durations import EXPECTED_DURATION, duration_seconds
from headrace.core.errors import OptionError
from headrace.core.options import option
from headrace.server import limits

_check = Checker(OptionError)

_KEEP_ALIVE = "5m"  # as in Ollama
_KEY_VARIABLES = ("HEADRACE_API_KEY", "VLLM_API_KEY")  # a deployment that moves here must not lose its guard

# The flags of `vllm serve` that change nothing here, and why.
IGNORED_SERVER_OPTIONS = {
    "enable_auto_tool_choice": "tool calls are always parsed",
    "tool_call_parser": "the chat template shows the form of tool calls",
    "enable_reasoning": "reasoning is always parsed",
    "reasoning_parser": "the chat template shows whether the model reasons",
    "chat_template_content_format": "text parts are always joined",
    "enable_prompt_tokens_details": "usage always reports cached tokens",
    "enable_tokenizer_info_endpoint": "/tokenizer_info is always served",
    "enable_request_id_headers": "replies always have X-Request-Id",
    "enable_server_load_tracking": "/load always counts",
    "max_log_len": "prompts are never logged",
    "disable_fastapi_docs": "there are no documentation pages",
    "disable_frontend_multiprocessing": "the engine always has its own process",
    "api_server_count": "one process keeps up with the engine",
}


@dataclass(kw_only=True)
class ServiceOptions:
    """What `serve` and `run-batch` share."""

    served_model_name: list[str] | None = option(None, "Names that requests may use. Default: the model's.")
    max_logprobs: int = option(100, "Most alternatives that a request may ask for at each token; -1 is all.")
    default_chat_template_kwargs: str | None = option(None, 'Template variables as JSON: {"enable_thinking": false}.')
    lora_modules: list[str] | None = option(None, "Adapters to serve as models, each as NAME=PATH.")

    def __post_init__(self) -> None:
        self.adapter_paths = list(map(_name_and_path, self.lora_modules or ()))
        _check.integer("max_logprobs", self.max_logprobs, -1)
        self.template_defaults: dict[str, Any] = _json(
            "default_chat_template_kwargs", self.default_chat_template_kwargs, dict
        )


@dataclass(kw_only=True)
class ServerOptions(ServiceOptions):
    host: str = option("127.0.0.1", "0.0.0.0 accepts other machines; set --api-key then.")
    port: int = option(8000, "0 takes any free one.")
    uds: str | None = option(None, "Listen on this Unix socket, in place of a host and port.")
    api_key: list[str] | None = option(None, "Keys of which a request must bring one. Default: HEADRACE_API_KEY.")
    lora_root: str | None = option(None, "Turns on the routes that load adapters, from this folder only.")
    weights_root: str | None = option(None, "Turns on the route that updates the weights, from this folder only.")
    keep_alive: str | None = option(
        None,
        "How long an idle model stays loaded: 30s, 1h, or -1 for ever. Default: 5m, but an only model stays.",
    )
    max_loaded_models: int | None = option(None, "Most models in memory at once. Default: as many as fit.")
    max_memory_bytes: int | None = option(None, "Memory for the server and its models, such as 8G. Default: all free.")
    allow_pull: bool = option(False, "Let clients download models, with Ollama's /api/pull.")
    allow_delete: bool = option(False, "Let clients delete downloaded models, with Ollama's /api/delete.")
    root_path: str = option("", "The prefix under which a proxy shows this server.")
    max_num_queued_reqs: int | None = option(
        None, "Sequences that may run or wait before requests get a 429. Default: 512 more than --max-num-seqs."
    )
    max_body_bytes: int = option(limits.MAX_BODY_BYTES, "Largest request body.")
    max_stored_response_bytes: int = option(64 << 20, "Memory for responses that a later request may go on from.")
    batch_dir: str | None = option(None, "Turns on /v1/files and /v1/batches, which keep their data in this folder.")
    max_file_bytes: int = option(200 << 20, "Largest file that may be uploaded.")
    max_stored_file_bytes: int = option(10 << 30, "Size of one API key's files, beyond which it can add none.")
    sse_keep_alive_interval: float = option(1.0, "Seconds of silence before a stream gets a keep-alive; 0 is never.")
    shutdown_timeout: float = option(300.0, "Seconds that running requests get after SIGTERM.")
    ssl_certfile: str | None = option(None, "Serve TLS with this certificate.")
    ssl_keyfile: str | None = option(None, "Its private key.")
    ssl_ca_certs: str | None = option(None, "Authorities for clients' certificates.")
    ssl_cert_reqs: int = option(0, "Clients' certificates are ignored (0), optional (1) or required (2).")
    allowed_origins: str | None = option(None, 'Turns CORS on for a JSON list of origins: ["https://example.com"].')
    allowed_methods: str = option('["*"]', "CORS methods, as a JSON list.")
    allowed_headers: str = option('["*"]', "CORS headers, as a JSON list.")
    allow_credentials: bool = option(False, "Let CORS requests carry credentials.")
    uvicorn_log_level: str = option("info", "critical, error, warning, info or debug.")
    disable_uvicorn_access_log: bool = option(False, "Do not log each request.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check.integer("port", self.port, 0, 65535)
        _check.integer("max_num_queued_reqs", self.max_num_queued_reqs or 0, 0)
        for name in ("max_loaded_models", "max_memory_bytes"):
            if (value := getattr(self, name)) is not None:
                _check.integer(name, value, 1)
        if (seconds := duration_seconds(self.keep_alive or _KEEP_ALIVE)) is None:
            _check.refuse("keep_alive", self.keep_alive, EXPECTED_DURATION)
        self.keep_alive_seconds: float = seconds
        _check.integer("max_body_bytes", self.max_body_bytes, 1)
        _check.integer("max_stored_response_bytes", self.max_stored_response_bytes, 0)
        _check.integer("max_file_bytes", self.max_file_bytes, 1)
        _check.integer("max_stored_file_bytes", self.max_stored_file_bytes, 1)
        if self.batch_dir is not None and not self.batch_dir.strip():
            _check.refuse("batch_dir", self.batch_dir, "a folder's path")
        _check.integer("ssl_cert_reqs", self.ssl_cert_reqs, 0, 2)
        _check.number("sse_keep_alive_interval", self.sse_keep_alive_interval, 0)
        _check.number("shutdown_timeout", self.shutdown_timeout, 0)
        _check.choice(
            "uvicorn_log_level", self.uvicorn_log_level, ("critical", "error", "warning", "info", "debug", "trace")
        )
        for name, root in (("lora_root", self.lora_root), ("weights_root", self.weights_root)):
            if root is not None and not os.path.isdir(root):
                _check.refuse(name, root, "a folder")
        self.api_key = self.api_key or [os.environ[name] for name in _KEY_VARIABLES if name in os.environ][:1]
        if self.api_key and not all(key.strip() for key in self.api_key):
            raise OptionError(
                "The API key is empty, which would guard nothing. Set --api-key or HEADRACE_API_KEY, or neither."
            )
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise OptionError("The TLS options need a certificate. Add --ssl-certfile.")
        self.cors: dict[str, list[str]] = {
            f"allow_{kind}": list(map(str, _json(f"allowed_{kind}", getattr(self, f"allowed_{kind}"), list)))
            for kind in ("origins", "methods", "headers")
        }


def _name_and_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    fields = _json("lora_modules", text, dict) if text.startswith("{") else {"name": name, "path": path}
    if not all(fields.get(key) and isinstance(fields[key], str) for key in ("name", "path")):
        _check.refuse("each of lora_modules", text, 'NAME=PATH, or JSON with a "name" and a "path"')
    return fields["name"], fields["path"]


def _json(name: str, text: str | None, kind: type) -> Any:
    try:
        value = kind() if text is None else json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, kind):
        _check.refuse(name, text, 'a JSON list such as ["a", "b"]' if kind is list else "a JSON object")
    return value
