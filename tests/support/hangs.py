import faulthandler

import pytest


@pytest.fixture(autouse=True)
def _end_a_hang():
    """Import this to use it. It ends the process, since no signal handler runs inside a native call."""
    faulthandler.dump_traceback_later(600, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()
