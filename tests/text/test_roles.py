"""No message is dropped, whatever its role."""

import pytest

from headrace import RequestError

SKIPPING = (
    "{% for m in messages %}{% if m.role in ('user', 'assistant') or m.role == 'system' and loop.first %}"
    "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
)
RAISING = SKIPPING.replace("{% endif %}", "{% else %}{{ raise_exception('role') }}{% endif %}")
PRINTING = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


@pytest.fixture
def prompt_of(qwen):
    def render(template, *roles):
        messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
        return qwen.get_tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False)

    return render


@pytest.mark.parametrize("template", [SKIPPING, RAISING], ids=["skipping", "raising"])
def test_other_spellings_of_a_role_are_understood(prompt_of, template):
    assert prompt_of(template, "System", "User", "AI", "human") == "[system]0[user]1[assistant]2[user]3"


def test_a_turn_that_the_template_has_no_place_for_is_the_user_s(prompt_of):
    assert prompt_of(SKIPPING, "system", "user", "system", "tool") == "[system]0[user]1[user]2[user]3"


def test_an_unknown_role_is_refused_only_where_it_would_be_lost(prompt_of):
    with pytest.raises(RequestError, match=r"messages\[1\] has the role 'narrator'"):
        prompt_of(SKIPPING, "user", "narrator")
    assert prompt_of(PRINTING, "User", "narrator") == "[User]0[narrator]1"
    assert prompt_of("{{ messages[-1].content }}", "system", "user") == "1"
