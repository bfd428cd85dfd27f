"""`headrace conformance`. Each other back end's own tests run its cases."""

from support.commands import headrace

from headrace.tools import conformance


def test_the_command_checks_the_native_back_end():
    status, text, _ = headrace("conformance", "cpu", "--dtype", "float32")
    assert (status, text.count("passed")) == (0, len(conformance.CASES))
