"""The chat template and the end token that a trainer has saved beside an adapter."""

import copy
from weakref import WeakValueDictionary

from headrace.core.checks import show
from headrace.core.errors import ModelError, RequestError
from headrace.core.log import logger
from headrace.loading.tokenization import Tokenization
from headrace.text.end_tokens import turn_end_tokens
from headrace.text.tokenizer import Tokenizer
from headrace.text.tokenizer_files import chat_templates, named_tokens
from headrace.weights.files import ModelFiles
from headrace.weights.identity import digest_of_fields

CHAT_FILES = (
    *("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "chat_template.json"),
    *("tokenizer_config.json", "special_tokens_map.json"),
)
VOCABULARY_FILE = "tokenizer.json"


def chat_version(files: ModelFiles) -> str:
    """Changes when one of those files is written, added or removed."""
    found = map(files.stored, filter(None, map(files.find, CHAT_FILES)))
    return digest_of_fields([[str(file.real_path), *file.version] for file in found])


class AdapterChats:
    """Adapters that chat alike share one `Tokenization`, since it may come to hold a grammar compiler."""

    def __init__(self, base: Tokenization) -> None:
        self._base = base
        self._shared: WeakValueDictionary[str, Tokenization] = WeakValueDictionary()

    def read(self, files: ModelFiles) -> tuple[Tokenization, str]:
        """The adapter's tokenization, and a digest of how it differs from the base's, which is empty if it does not."""
        base = self._base
        if base.tokenizer is None or base.model.options.chat_template:  # the user's own template comes first
            return base, ""
        ends = {name: token for name, token in named_tokens(files.find).items() if name in ("bos_token", "eos_token")}
        tokenizer = base.tokenizer.with_chat(chat_templates(files.find), ends)
        if _chat_of(tokenizer) == _chat_of(base.tokenizer):
            return base, ""
        _check(files, tokenizer)
        template = tokenizer.chat_template or ""
        used = [token for token in turn_end_tokens(tokenizer.has_added_token) if token in template]
        end_ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(used)]
        own = copy.copy(base)
        own.tokenizer = tokenizer
        own.chat_end_ids |= {token for token in end_ids if token is not None and token < base.vocab_size}
        digest = digest_of_fields(_chat_of(tokenizer))
        logger.info("The adapter %s chats by its own template and end token.", files.name)
        return self._shared.setdefault(digest, own), digest


def _chat_of(tokenizer: Tokenizer) -> list[str | None]:
    return [tokenizer.chat_template, tokenizer.template_for(tools=True), tokenizer.bos_token, tokenizer.eos_token]


def _check(files: ModelFiles, tokenizer: Tokenizer) -> None:
    from headrace.text.chat_template import compile_template

    for template in filter(None, (tokenizer.chat_template, tokenizer.template_for(tools=True))):
        try:
            compile_template(template)
        except RequestError as error:
            raise ModelError(str(error)) from None
    added = files.json(VOCABULARY_FILE).get("added_tokens")
    written = " ".join(filter(None, _chat_of(tokenizer)))
    for token in added if isinstance(added, list) else ():
        match token:
            case {"content": str(text), "id": int(number)} if text in written:
                if tokenizer.convert_tokens_to_ids(text.encode(errors="replace").decode()) != number:
                    logger.warning(
                        "The adapter %s chats with the token %s as id %d, which the model's tokenizer does not have, "
                        "so its prompts are not those that it was trained on. Name the adapter as the tokenizer too.",
                        *(files.name, show(text), number),
                    )
                    return
