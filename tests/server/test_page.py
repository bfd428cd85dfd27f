"""The chat page, in headless Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.servers import Server, force, wait_for

MARKUP = "<img src=x onerror=\"document.title='ran'\"> <b>b</b>"


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_with_a_key_settings_and_reasoning(server, page):
    bodies, urls = [], []

    def steer(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | force(f"<think>{MARKUP}</think>{MARKUP}")))

    page.on("request", lambda request: urls.append(request.url))
    page.route("**/v1/chat/completions", steer)
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("k")
    page.get_by_label("Temperature").fill("0")
    expect(page.locator("#model")).to_have_text("m")
    send(page, MARKUP)
    expect(page.locator(".content")).to_have_text(MARKUP)
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning")).to_have_text(MARKUP)
    send(page, "More")
    expect(page.locator(".content")).to_have_text([MARKUP, MARKUP])
    assert (bodies[1]["temperature"], [turn["content"] for turn in bodies[1]["messages"]]) == (
        0,
        [MARKUP, MARKUP, "More"],
    )
    assert (page.title(), page.locator("#log img, #log b").count()) == ("Headrace", 0)
    assert all(url.startswith(server.url) for url in urls)

    expect(page.get_by_role("button", name="Send")).to_be_visible()
    send(page, "x" * 2000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message", exact=True)).to_have_value("x" * 2000)


def test_tokens_that_arrive_together_are_drawn_together(server, page):
    chunk = {"choices": [{"delta": {"content": "a"}}], "usage": {"completion_tokens": 5000}}
    stream = f"data: {json.dumps(chunk)}\n\n" * 5000 + "data: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream, content_type="text/event-stream"))
    page.goto(server.url)
    send(page, "Hi")
    expect(page.locator(".content")).to_have_text("a" * 5000)
    assert page.locator(".content").evaluate("content => content.childNodes.length") < 500


def test_stop_frees_the_request(slow_model, page):
    endless = {"logit_bias": {"97": 100}}
    page.route(
        "**/v1/chat/completions", lambda r: r.continue_(post_data=json.dumps(r.request.post_data_json | endless))
    )
    with Server(*slow_model) as server:
        page.goto(server.url)
        send(page, "Hi")
        expect(page.locator(".content")).to_contain_text("aaa")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".speed")).to_contain_text("stopped")
        wait_for(lambda: server.metric("num_requests_running") == 0)
