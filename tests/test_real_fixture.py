"""Tests of real weights skip only where the hub cannot be reached."""

import pytest
from support.hub import Hub, dead_endpoint, download_or_skip, point_at

from headrace import ModelError


def test_a_hub_that_cannot_be_reached_skips(tmp_path, monkeypatch):
    with dead_endpoint(accepts=False) as url:
        point_at(monkeypatch, url)
        with pytest.raises(pytest.skip.Exception, match="out of reach"):
            download_or_skip("ours/tiny", tmp_path)


@pytest.mark.parametrize(("status", "message"), [(None, "has no tokenizer.json"), (403, "private or gated")])
def test_a_hub_that_lacks_or_refuses_a_file_fails(tmp_path, monkeypatch, status, message):
    with Hub(tmp_path) as hub:
        hub.status = status
        point_at(monkeypatch, hub.url)
        with pytest.raises((ModelError, pytest.skip.Exception), match=message) as caught:
            download_or_skip("ours/tiny", tmp_path / "cache")
    assert caught.type is ModelError
