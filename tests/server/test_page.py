"""The chat page, in headless Chromium."""

import base64
import io
import json
import re
import shutil
from importlib import resources

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import templates
from support.browser import Tab, event
from support.media_inputs import data_url, png
from support.servers import Server, wait_for

MARKUP = "<img src=x onerror=\"document.title='ran'\"> <b>b</b>"
DONE = "data: [DONE]\n\n"
KEY = (
    """sessionStorage.getItem("headrace.key") ?? sessionStorage.setItem("headrace.key", '{"version":1,"value":"k"}')"""
)
LASTING_UNDO = "{ const start = setTimeout; window.setTimeout = (call, ms) => (ms >= 10_000 ? 0 : start(call, ms)); }"
COPY_IMAGE = """(bytes) => navigator.clipboard.write([
    new ClipboardItem({ "image/png": new Blob([Uint8Array.from(bytes)], { type: "image/png" }) }),
])"""
# The first release's stored conversation, which every later one has to open.
VERSION_1 = {
    "version": 1,
    "id": "00000000000000aa",
    "title": "Kept",
    "attachments": [],
    "stamps": {"title": 1},
    "chosen": "a",
    "messages": [
        {"id": "q", "parent": None, "role": "user", "created": 1, "revision": 0, "content": "Old", "images": []},
        {"id": "a", "parent": "q", "role": "assistant", "created": 2, "revision": 3, "content": "Gold", "images": []}
        | {"state": "done", "reasoning": "", "model": "gone"},
    ],
}
STORE = """async (records) => {
    const request = indexedDB.open("headrace");
    await new Promise((resolve) => (request.onsuccess = resolve));
    const store = request.result.transaction("conversations", "readwrite").objectStore("conversations");
    for (const record of records) store.put(record);
    const all = store.getAll();
    await new Promise((resolve) => (store.transaction.oncomplete = resolve));
    request.result.close();
    return all.result;
}"""


@pytest.fixture(scope="module")
def context():
    """One for all the tests, since each new one opens a window."""
    names = "chromium-headless-shell", "chromium", "google-chrome"  # the first has no windows, and costs the least
    if not (chromium := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        expect.set_options(timeout=60_000)
        context = browser.new_context()
        context.set_default_timeout(60_000)
        context.new_page()  # which keeps the window open
        yield context
        browser.close()


@pytest.fixture(scope="module")
def server(tiny):
    """Its context holds 1,024 tokens."""
    flags = "--chat-template", templates.JSON_CALLS, "--api-key", "k", "--num-threads", 1
    with Server(tiny("qwen2"), *flags, key="k") as running:
        yield running


@pytest.fixture(scope="module")
def shared_tab(context):
    tab = Tab(context.new_page())
    tab.page.add_init_script(f"{KEY};{LASTING_UNDO}")
    return tab


@pytest.fixture
def tab(shared_tab, server, open_tab):
    """The page, with empty storage and the right key. A tab of its own would double the cost of a test."""
    shared_tab.open(server.url)
    yield shared_tab
    shared_tab.leave()


@pytest.fixture
def open_tab(context, server):
    """Opens a tab that runs `script` before the page's own. After the test, the storage is cleared."""
    tabs = []

    def open_tab(url=server.url, script=KEY):
        tabs.append(tab := Tab(context.new_page()))
        tab.page.add_init_script(script)
        tab.open(url)
        return tab

    yield open_tab
    for tab in tabs:
        tab.page.close()
    devtools = context.new_cdp_session(context.pages[0])
    devtools.send("Storage.clearDataForOrigin", {"origin": server.url, "storageTypes": "indexeddb,local_storage"})
    devtools.detach()
    for tab in tabs:
        tab.check()


def test_markdown_is_rendered_and_markup_stays_text(tab):
    tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    code = "if a < b:\n    print('</code>')"
    answer = f"**Bold** {MARKUP} [bad](javascript:alert(1)) ![far](http://127.0.0.1/a.png)\n\n```python\n{code}\n```"
    tab.ask(MARKUP, f"<think>{MARKUP}</think>{answer}")
    expect(tab.answers.locator("strong")).to_have_text("Bold")
    expect(tab.answers).to_contain_text(MARKUP)
    expect(tab.answers.get_by_role("link")).to_have_text(["far"])
    expect(tab.questions).to_have_text([MARKUP])
    expect(tab.listed).to_have_text([MARKUP])
    expect(tab.page.locator(".speed")).to_have_text(re.compile(r"m · \d+ tokens( · [\d.]+\stokens/s)?$"))
    expect(tab.page.locator(".reasoning")).to_be_hidden()
    tab.page.get_by_text("Reasoning").click()
    expect(tab.page.locator(".reasoning")).to_have_text(MARKUP)
    assert tab.page.locator(":is(#log, #conversations) :is(img, b)").count() == 0
    tab.page.evaluate("navigator.clipboard.writeText('')")
    tab.button("Copy the code").click()
    assert wait_for(lambda: tab.page.evaluate("navigator.clipboard.readText()")) == code
    tab.ask("More", "No")
    assert tab.sent() == [MARKUP, answer, "More"]


def test_a_streamed_answer_ends_as_its_whole_text_renders_and_survives_a_reload(open_tab):
    fed_by_hand = """
        const original = fetch;
        window.fetch = async (path, ...rest) => {
            if (!path.endsWith("completions")) return original(path, ...rest);
            const stream = new ReadableStream({ start: (source) => (window.feed = (text) => source.enqueue(text)) });
            return new Response(stream.pipeThrough(new TextEncoderStream()));
        }"""
    tab = open_tab(script=f"{KEY};{fed_by_hand}")
    tab.send("Hi")
    tab.page.wait_for_function("() => window.feed")
    pieces = {"h1": "# One\r\n\r\n😀 two\n\nthree\n\n", "li": "1. a\n\n2", "pre": ". b\n\n```\nc", "em": "d\n```\n*e*"}
    for tag, piece in pieces.items():
        tab.page.evaluate("(text) => feed(text)", event(piece))
        expect(tab.answers.locator(tag).first).to_be_visible()
    streamed = tab.answers.inner_html()
    tab.page.evaluate("(text) => feed(text)", DONE)
    expect(tab.button("Copy the answer")).to_be_visible()
    tab.wait()
    tab.page.reload()
    expect(tab.answers.locator("li")).to_have_text(["a", "b"])
    assert tab.answers.inner_html() == streamed

    tab.send("Again")
    tab.page.evaluate("import('./library.js').then((library) => library.whenIdle())")
    tab.page.reload()
    expect(tab.questions).to_have_text(["Hi", "Again"])
    expect(tab.ending).to_contain_text("unfinished")


def test_a_fast_stream_is_whole_even_without_the_renderer(tab):
    tab.page.route("**/markdown", lambda route: route.abort())
    tab.replay(event("*a") * 3000 + DONE)
    tab.ask("Hi")
    expect(tab.answers).to_have_text("*a" * 3000)
    assert tab.answers.evaluate("content => content.querySelectorAll('*').length") == 1


def test_conversations_drafts_and_settings_survive_a_reload(tab):
    tab.set("System message", "Be brief")
    tab.set("Top-k", "5")
    tab.ask("First", "One")
    tab.box.fill("A draft\nof two lines")
    tab.button("New chat").click()
    tab.box.fill("Never sent")
    tab.page.reload()
    expect(tab.box).to_have_value("Never sent")
    expect(tab.listed).to_have_text(["Draft: Never sent", "First"])
    tab.listed.last.click()
    expect(tab.answers).to_have_text(["One"])
    expect(tab.box).to_have_value("A draft\nof two lines")
    tab.ask("Second")
    assert (tab.sent(), tab.bodies[-1]["top_k"]) == (["Be brief", "First", "One", "Second"], 5)


def test_editing_and_regenerating_keep_every_version(tab):
    tab.ask("First", "One")
    tab.say("Two")
    tab.button("Regenerate").click()
    expect(tab.answers).to_have_text(["Two"])
    tab.wait()
    tab.button("Edit").click()
    tab.page.get_by_label("Edited message").fill("Changed")
    tab.page.reload()
    tab.say("Three")
    tab.button("Ask again").click()
    expect(tab.answers).to_have_text(["Three"])
    assert tab.sent() == ["Changed"]
    tab.button("Previous version").click()
    expect(tab.questions).to_have_text(["First"])
    expect(tab.answers).to_have_text(["Two"])
    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["One"])


def test_export_delete_undo_and_import(tab):
    def import_file(text):
        file = {"name": "chats.json", "mimeType": "application/json", "buffer": text.encode()}
        tab.page.locator("#import-file").set_input_files(file)

    tab.ask("Café", "One")
    tab.box.fill("Later")
    tab.listed.hover()
    assert tab.download(tab.button("Export")) == "# Café\n\n## You\n\nCafé\n\n## m\n\nOne\n\n## Draft\n\nLater\n"
    exported = tab.download(tab.button("Export all"))
    tab.listed.hover()
    tab.button("Delete").click()
    expect(tab.listed).to_have_count(0)
    tab.button("Undo").click()
    expect(tab.box).to_have_value("Later")
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete all").click()
    expect(tab.button("Undo")).to_be_visible()
    assert tab.page.evaluate(STORE, []) == []

    import_file(exported[:-9])
    expect(tab.notices).to_contain_text("chats.json cannot be imported")
    import_file(json.dumps({"version": 2, "conversations": []}))
    expect(tab.notices).to_contain_text("newer version")
    import_file(json.dumps({"version": 1, "conversations": [VERSION_1, VERSION_1 | {"messages": [7]}, None]}))
    expect(tab.notices).to_contain_text("2 conversations in chats.json cannot be read")
    import_file("\ufeff" + exported.replace("\n", "\r\n"))
    expect(tab.listed).to_have_text(["Café", "Kept"])
    for said in "Deleted 1 conversation.", "Deleted 2 conversations.":
        tab.listed.last.hover()
        tab.button("Delete").click()
        expect(tab.page.locator("#toast")).to_contain_text(said)
    tab.button("Undo").click()
    expect(tab.listed).to_have_text(["Café", "Kept"])
    tab.listed.first.click()
    expect(tab.answers).to_have_text(["One"])
    expect(tab.box).to_have_value("Later")


def test_the_picker_and_images(tab, tmp_path):
    kinds = {"embedder": ["embedding"], "m": ["completion"], "eyes": ["completion", "vision"]}
    models = [{"id": name, "capabilities": kind} for name, kind in kinds.items()]
    tab.page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    tab.page.reload()
    picker = tab.page.get_by_label("Model", exact=True)
    expect(picker.locator("option")).to_have_text(["m", "eyes"])
    Image.new("RGB", (4096, 64)).save(wide := io.BytesIO(), "PNG")
    files = {"small.png": png(0), "wide.png": wide.getvalue(), "broken.png": b"text"}
    tab.page.locator("#files").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(tab.notices).to_contain_text("broken.png cannot be read")
    tab.box.fill("Look")
    tab.box.press("Enter")
    expect(tab.notices).to_contain_text("m does not take images")
    picker.select_option("eyes")
    tab.wait()
    tab.page.reload()
    expect(tab.page.locator("#attachments img")).to_have_count(2)
    expect(picker).to_have_value("eyes")
    tab.replay(event("Seen") + DONE)
    tab.ask("Look")
    [[small, scaled, text]] = tab.sent()
    assert (tab.bodies[-1]["model"], small["image_url"]["url"], text["text"]) == ("eyes", data_url(0), "Look")
    assert Image.open(io.BytesIO(base64.b64decode(scaled["image_url"]["url"].partition(",")[2]))).size == (2048, 32)
    expect(tab.page.locator("#log img")).to_have_count(2)
    picker.select_option("m")
    tab.ask("And now?", "No")
    assert tab.sent() == ["[An image was left out.]\n\nLook", "Seen", "And now?"]

    picker.select_option("eyes")
    tab.button("New chat").click()
    tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.page.evaluate(COPY_IMAGE, list(png(1)))
    tab.page.locator("#scroller").press("Control+v")
    (dropped := tmp_path / "dropped.png").write_bytes(png(2))
    devtools = tab.page.context.new_cdp_session(tab.page)
    drag = {"x": 700, "y": 300, "data": {"items": [], "files": [str(dropped)], "dragOperationsMask": 1}}
    for kind in "dragEnter", "dragOver", "drop":
        devtools.send("Input.dispatchDragEvent", drag | {"type": kind})
    expect(tab.page.locator("#attachments img")).to_have_count(2)
    tab.steer(model="m")  # which refuses them
    tab.ask("These")
    expect(tab.ending).to_contain_text("takes only text")
    assert [part["type"] for part in tab.sent()[0]] == ["image_url", "image_url", "text"]
    tab.replay(event("Fine") + DONE)
    tab.ask("Never mind")
    assert tab.sent() == ["[An image was left out.]\n\nThese\n\nNever mind"]


def test_a_message_that_fails_or_is_stopped_early_stays_beside_the_new_text(tab):
    held = tab.hold()
    tab.send("Fails")
    tab.box.fill("New text")
    tab.wait_for_requests(1)
    held[0].fulfill(status=500, json={"error": {"message": "It broke."}})
    expect(tab.ending).to_contain_text("It broke.")
    expect(tab.box).to_have_value("New text")
    tab.send("Stopped")
    tab.box.fill("Newer text")
    tab.button("Stop").dblclick()
    expect(tab.ending).to_contain_text("Stopped before the answer began")
    expect(tab.box).to_be_focused()
    expect(tab.questions).to_have_text(["Fails", "Stopped"])
    tab.say("Both")
    tab.button("Try again").click()
    expect(tab.answers.last).to_have_text("Both")
    expect(tab.box).to_have_value("Newer text")
    assert tab.sent() == ["Fails\n\nStopped"]


def test_stop_frees_the_request_and_a_dead_server_is_named(slow_model, open_tab):
    with Server(*slow_model) as server:
        tab = open_tab(server.url)
        tab.steer(logit_bias={"97": 100})
        tab.send("Hi")
        expect(tab.page.locator(".speed")).to_contain_text("tokens/s")
        tab.box.press("Escape")
        expect(tab.ending).to_contain_text("Stopped.")
        wait_for(lambda: server.metric("num_requests_running") == 0)
        tab.send("Again")
        expect(tab.answers.nth(1)).to_contain_text("aaa")
    expect(tab.ending).to_contain_text("lost before the answer was complete")
    expect(tab.answers.nth(1)).to_contain_text("aaa")
    tab.respond = lambda route: route.abort("connectionrefused")  # another test's server may have the port by now
    tab.button("Continue").click()
    expect(tab.ending).to_contain_text("The server cannot be reached")
    expect(tab.answers.nth(1)).to_contain_text("aaa")


def test_a_missing_wrong_or_curly_key_is_called_so(open_tab):
    tab = open_tab(script="")
    expect(tab.notices).to_contain_text("needs its API key")
    tab.set("API key", "wrong")
    tab.ask("Hi")
    expect(tab.ending).to_contain_text("The API key is wrong. Correct")
    tab.set("API key", "“k”")
    tab.button("Try again").click()
    expect(tab.ending).to_contain_text("The API key is wrong. It has the character “ (U+201C)")
    tab.set("API key", " k ")
    tab.button("Try again").click()
    expect(tab.answers).to_have_text(["Yes"])
    expect(tab.notices).to_be_empty()
    assert "headrace.key" not in tab.page.evaluate("Object.keys(localStorage)")


def test_a_full_conversation_goes_on(tab):
    tab.ask("x" * 500)
    tab.ask("y" * 600, "Still here")
    expect(tab.page.locator(".left-out").last).to_contain_text("first 2 messages were left out")
    expect(tab.answers).to_have_text(["Yes", "Still here"])
    assert tab.sent() == ["y" * 600]

    tab.steer(logit_bias={"97": 100})
    tab.ask("Go on")
    expect(tab.ending).to_contain_text("context is full")
    tab.say("End")
    tab.button("Continue").click()
    expect(tab.answers.last).to_have_text(re.compile(r"^a+End\s*$"))
    tab.wait()

    tab.ask("z" * 2000, "Short")
    expect(tab.ending).to_contain_text("too long for the model, even by itself")
    tab.button("Edit the message").click()
    expect(tab.page.get_by_label("Edited message").last).to_have_value("z" * 2000)
    tab.ask("Instead")
    expect(tab.answers.last).to_have_text("Short")
    assert tab.sent()[-1] == "Instead"


def test_a_double_click_sends_once_and_keeps_the_focus(tab):
    held = tab.hold()
    tab.box.fill("Once")
    tab.button("Send").dblclick()
    tab.wait_for_requests(1)
    held[0].fulfill(body=event("Answered") + DONE)
    expect(tab.answers).to_have_text(["Answered"])
    expect(tab.questions).to_have_text(["Once"])
    expect(tab.box).to_be_focused()
    assert (len(tab.bodies), tab.box.input_value()) == (1, "")


def test_an_empty_reply_and_bad_numbers_are_explained_and_a_comma_is_a_point(tab):
    tab.replay(event("") + DONE)
    tab.ask("Hi")
    expect(tab.ending).to_contain_text("without writing an answer")
    expect(tab.questions).to_have_text(["Hi"])
    tab.box.fill("Kept")
    for label, value in ("Max tokens", "0"), ("Max tokens", "1,000"), ("Temperature", "0,7,"):
        tab.set(label, value)
        tab.box.press("Enter")
        expect(tab.notices).to_contain_text(f"{label} is “{value}”, but must be")
    expect(tab.box).to_have_value("Kept")
    tab.set("Max tokens", "2")
    tab.set("Temperature", "0,7")
    tab.ask("Kept", "Longer")
    expect(tab.ending).to_contain_text("limit on tokens")
    assert [body.get("temperature") for body in tab.bodies] == [None, 0.7]


def test_new_chat_can_be_undone_by_keyboard(tab):
    expect(tab.box).to_be_focused()
    tab.ask("First")
    expect(tab.box).to_be_focused()
    tab.page.keyboard.type("a")
    tab.page.keyboard.press("Shift+Enter")
    tab.button("New chat").press("Enter")
    expect(tab.questions).to_have_count(0)
    expect(tab.box).to_be_focused()
    tab.page.keyboard.press("Shift+Tab")
    expect(tab.button("Undo")).to_be_focused()
    tab.page.keyboard.press("Enter")
    expect(tab.questions).to_have_text(["First"])
    expect(tab.box).to_have_value("a\n")
    expect(tab.box).to_be_focused()


def test_at_320_pixels_the_settings_leave_the_conversation_in_view(tab):
    tab.page.set_viewport_size({"width": 320, "height": 568})
    tab.replay(event(f"```\n{'wide' * 50}\n```\n{'word' * 50}\n\n**Last**") + DONE)
    tab.ask("Hi")
    tab.button("Settings").click()
    expect(tab.answers.locator("strong")).to_be_in_viewport(ratio=1)
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    assert tab.page.locator("#scroller").bounding_box()["height"] >= 568 / 3
    assert tab.page.locator("html, #scroller").evaluate_all("all => all.every((e) => e.scrollWidth <= e.clientWidth)")
    tab.button("Conversations").click()
    tab.listed.click()
    expect(tab.listed).to_be_hidden()


def test_two_tabs_keep_each_others_messages_and_drafts(tab, open_tab):
    one = tab
    one.ask("Shared")
    two = open_tab(one.page.url, script=f"{KEY}; BroadcastChannel.prototype.postMessage = () => {{}}")
    expect(two.questions).to_have_text(["Shared"])
    two.ask("From two")  # which the first tab does not hear of
    one.ask("From one")
    one.box.fill("Draft one")
    two.box.fill("Draft two")
    for each, name in (one, "one"), (two, "two"):
        each.page.reload()
        expect(each.box).to_have_value(f"Draft {name}")
    [record] = one.page.evaluate(STORE, [])
    questions = [message["content"] for message in record["messages"] if message["role"] == "user"]
    assert sorted(questions) == ["From one", "From two", "Shared"]
    one.button("New chat").click()
    one.ask("Another")
    expect(two.listed).to_have_text(["Another", "Shared"])


def test_the_first_format_opens_and_what_cannot_be_read_is_left_alone(tab):
    tab.wait()
    newer = {"version": 2, "id": "00000000000000bb", "turns": ["Future"]}
    tab.page.evaluate(STORE, [VERSION_1, newer])
    tab.page.reload()
    expect(tab.notices).to_contain_text("1 conversation saved by a newer version")
    tab.listed.click()
    expect(tab.answers).to_have_text(["Gold"])
    tab.ask("New")
    assert tab.sent() == ["Old", "Gold", "New"]
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete all").click()
    expect(tab.button("Undo")).to_be_visible()
    assert tab.page.evaluate(STORE, []) == [newer]


def check_that_nothing_is_lost(tab, cause):
    tab.ask("First", "One")
    tab.box.fill("A draft")
    expect(tab.notices).to_contain_text(f"storage is {cause}, so conversations cannot be saved")
    expect(tab.notices).to_contain_text(f"storage is {cause}, so drafts and settings cannot be saved")
    tab.button("New chat").click()
    tab.listed.click()
    expect(tab.answers).to_have_text(["One"])
    expect(tab.box).to_have_value("A draft")
    [exported] = json.loads(tab.download(tab.button("Export all")))["conversations"]
    assert [*(message["content"] for message in exported["messages"]), exported["draft"]] == ["First", "One", "A draft"]


def test_blocked_storage_is_reported_and_loses_nothing(open_tab):
    tab = open_tab(
        script="""for (const name of ["localStorage", "sessionStorage", "indexedDB", "BroadcastChannel"]) {
            Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
        }"""
    )
    tab.set("API key", "k")
    check_that_nothing_is_lost(tab, "blocked")


def test_full_storage_is_reported_loses_nothing_and_recovers(open_tab, server):
    tab = open_tab(f"{server.url}/icon.svg")  # the same origin, before its database exists
    devtools = tab.page.context.new_cdp_session(tab.page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    tab.page.evaluate("""() => {
        for (let size = 1 << 22; size; size >>= 1) try { localStorage[size] = "x".repeat(size); } catch {}
    }""")
    tab.page.goto(server.url)
    check_that_nothing_is_lost(tab, "full")
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    tab.page.evaluate("localStorage.clear()")
    tab.ask("Second", "Two")
    tab.page.reload()
    expect(tab.answers).to_have_text(["One", "Two"])


def test_every_file_is_served_without_a_key_under_a_strict_policy(server):
    for file in (resources.files("headrace.server") / "static").iterdir():
        response = server.http.get("/" + file.name.removesuffix("index.html"), headers={"x-api-key": ""})
        assert response.content == file.read_bytes()
        assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
        assert response.headers["x-dns-prefetch-control"] == "off"
    assert server.http.post("/markdown", json={"texts": []}, headers={"x-api-key": ""}).status_code == 401


@pytest.mark.parametrize(
    ("texts", "words"),
    [("a", "a list of strings"), ([1], "a list of strings"), ([""] * 65, "65"), (["a" * 200_001], "200001")],
    ids=["text", "number", "many", "long"],
)
def test_the_markdown_route_refuses_bad_input(server, texts, words):
    response = server.http.post("/markdown", json={"texts": texts})
    assert response.is_client_error
    assert words in response.json()["error"]["message"]


def test_the_markdown_route_replaces_half_a_character(server):
    response = server.http.post("/markdown", content=json.dumps({"texts": ["a\ud83d"]}))
    assert response.json()["rendered"][0]["rest"] == "<p>a\ufffd</p>\n"
