"""What a model's tokenizer and chat template allow, in the words of Ollama's capabilities."""

from headrace.core.errors import RequestError
from headrace.frontend.prompts import PromptReader
from headrace.loading.tokenization import Tokenization
from headrace.text.dialects.registry import dialect_of
from headrace.text.tool_prompt import shows_tools


def can_think(prompts: PromptReader) -> bool:
    try:
        prompt = prompts.read_chat([{"role": "user", "content": "?"}], chat_template_kwargs={"enable_thinking": True})
    except RequestError:  # it has no chat template
        return False
    return prompt.thinking != "none"


def writing_abilities(tokenization: Tokenization) -> list[str]:
    """Any model can be told of tools, but only one whose template has a place for them was trained to call them."""
    if (tokenizer := tokenization.tokenizer) is None:
        return []
    template = tokenizer.template_for(tools=True)
    abilities = {
        "tools": template and (dialect_of(template).places_tools or shows_tools(template)),
        "thinking": can_think(PromptReader(tokenization, tokenization.model.max_model_len)),
        "insert": tokenizer.infill_tokens,
    }
    return [name for name, is_able in abilities.items() if is_able]
