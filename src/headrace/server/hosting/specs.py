"""What the command line asks a server to serve."""

from collections.abc import Container
from dataclasses import dataclass, replace

from headrace.core.errors import OptionError
from headrace.core.options import EngineOptions
from headrace.server.options import ServerOptions


@dataclass(frozen=True)
class ModelSpec:
    engine: EngineOptions
    server: ServerOptions  # with this model's names, adapters and keep-alive
    shared: Container[str] = ()  # the engine's options that were given for all the models, and may not suit this one

    @property
    def names(self) -> list[str]:
        return self.server.served_model_name or [self.engine.model]


@dataclass(frozen=True)
class ServingPlan:
    named: list[ModelSpec]
    common: EngineOptions  # for a model that is found on this machine. Its `model` means nothing
    options: ServerOptions

    @property
    def only(self) -> ModelSpec | None:
        """The model that is loaded at the start and stays, unless there are several or an option lets it leave."""
        if len(self.named) != 1 or self.serves_local:
            return None
        options = self.named[0].server
        return self.named[0] if options.keep_alive is None and not options.max_memory_bytes else None

    @property
    def serves_local(self) -> bool:
        """A client that may pull a model expects to use it then."""
        return not self.named or self.options.allow_pull

    def local_spec(self, name: str, location: str) -> ModelSpec:
        options = replace(self.options, served_model_name=[name], lora_modules=None)
        return ModelSpec(replace(self.common, model=location), options, shared=vars(self.common))

    def check_adapters(self) -> None:
        for spec in self.named:
            if spec.server.adapter_paths and not spec.engine.enable_lora:
                raise OptionError(f"The lora-modules of {spec.names[0]} need enable-lora. Add it.")
        if self.options.lora_root and not any(
            one.enable_lora for one in (self.common, *(s.engine for s in self.named))
        ):
            raise OptionError("--lora-root needs --enable-lora. Add it, for at least one model.")
