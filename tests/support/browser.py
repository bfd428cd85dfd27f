"""Drives the chat page as its user does."""

import json
from urllib.parse import urljoin

from playwright.sync_api import expect

from support.servers import force

COMPLETIONS = "**/v1/chat/completions"


def event(content):
    return f"data: {json.dumps({'choices': [{'delta': {'content': content}}]})}\n\n"


class Tab:
    """The real server writes each answer, which `say` dictates."""

    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.questions = page.locator(".user .text")
        self.answers = page.locator(".content")
        self.ending = page.locator(".ending").last
        self.notices = page.locator("#notices")
        self.listed = page.locator("#conversations a")
        page.on("pageerror", lambda error: self._errors.append(error))
        page.on("request", lambda request: self._urls.append(request.url))

    def open(self, url):
        self.bodies = []  # of the page's requests for an answer
        self._origin, self._errors, self._urls = urljoin(url, "/"), [], []
        self.say("Yes")
        self.page.set_viewport_size({"width": 1280, "height": 720})
        self.page.route(COMPLETIONS, self._on_request)
        self.page.goto(url)

    def leave(self):
        """It stays on the same site, and so keeps its process."""
        self.page.goto(f"{self._origin}icon.svg")
        self.page.evaluate("sessionStorage.clear()")
        self.page.unroute_all()
        self.check()

    def check(self):
        """The page has thrown nothing, and asked nothing of another server."""
        assert not self._errors
        assert all(url.startswith((self._origin, "blob:", "data:")) for url in self._urls)

    def _on_request(self, route):
        self.bodies.append(route.request.post_data_json)
        self.respond(route)

    def steer(self, **fields):
        self.respond = lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    def say(self, text):
        self.steer(**force(text))

    def hold(self):
        """Requests get no reply. They are returned, to be ended by the test."""
        held = []
        self.respond = lambda route: held.append(route)
        return held

    def replay(self, stream):
        self.respond = lambda route: route.fulfill(body=stream, content_type="text/event-stream")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def set(self, label, value):
        if self.page.locator("#settings").is_hidden():
            self.button("Settings").click()
        self.page.get_by_label(label, exact=True).fill(value)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.box).to_have_value("")

    def ask(self, text, answer=None):
        if answer is not None:
            self.say(answer)
        self.send(text)
        self.wait()

    def wait(self):
        """Until the answer has ended, and the page has done with its database."""
        expect(self.page.locator("#stop")).to_be_hidden()
        self.page.evaluate("""async () => {
            const { whenIdle } = await import("./library.js");
            await whenIdle();
        }""")

    def wait_for_requests(self, number):
        while len(self.bodies) < number:
            self.page.wait_for_timeout(10)

    def sent(self):
        return [message["content"] for message in self.bodies[-1]["messages"]]

    def download(self, button):
        with self.page.expect_download() as download:
            button.click()
        return download.value.path().read_text(encoding="utf-8")
