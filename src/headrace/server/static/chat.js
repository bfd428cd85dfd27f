// The model's text reaches the page only as text nodes.
const byId = (id) => document.getElementById(id);
const settings = byId("settings").elements;
const NUMBERS = ["temperature", "top_p", "top_k", "repetition_penalty", "max_tokens", "seed"];
const MIN_PAUSE_MS = 30; // between two drawings of a reply

let history = [];
let running = null; // the AbortController of the reply that is being written

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("toggle").setAttribute("aria-expanded", shown);
}

function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (settings.key.value) headers.Authorization = `Bearer ${settings.key.value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    showSettings(true);
    throw new Error("This server needs its API key. Enter it in the settings.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function showModel() {
  try {
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    showError("");
  } catch (error) {
    showError(error.message);
  }
}

function requestFor(messages) {
  const system = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  const body = {
    messages: [...system, ...messages],
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  for (const name of NUMBERS) if (settings[name].value) body[name] = Number(settings[name].value);
  if (settings.thinking.value) body.chat_template_kwargs = { enable_thinking: settings.thinking.value === "on" };
  return JSON.stringify(body);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Runs `change`, and keeps the end in view unless the reader has scrolled away from it.
function following(change) {
  const log = byId("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

// Drawing lays the whole reply out again. Doing that for each token of a fast stream would leave no time for a click
// on Stop, so tokens gather between drawings, and a drawing is followed by a pause several times as long.
async function write(reply, response) {
  const part = (selector) => reply.querySelector(selector);
  const unseen = { reasoning: "", content: "", speed: "" };
  let firstTokenAt = null;
  let timer = null;
  let pause = 0;
  const draw = () => {
    const started = performance.now();
    following(() => {
      if (unseen.reasoning) part("details").hidden = false;
      for (const name of ["reasoning", "content"]) if (unseen[name]) part(`.${name}`).append(unseen[name]);
      part(".speed").textContent = unseen.speed;
    });
    unseen.reasoning = unseen.content = "";
    timer = null;
    pause = Math.max(MIN_PAUSE_MS, 4 * (performance.now() - started));
  };
  try {
    for await (const { choices, usage } of chunksOf(response)) {
      if (!choices.length) continue;
      const { delta, finish_reason: reason } = choices[0];
      firstTokenAt ??= performance.now();
      const seconds = (performance.now() - firstTokenAt) / 1000;
      const rate = seconds > 0.001 ? ` · ${((usage.completion_tokens - 1) / seconds).toFixed(1)} tokens/s` : "";
      unseen.reasoning += delta.reasoning ?? "";
      unseen.content += delta.content ?? "";
      unseen.speed = `${usage.completion_tokens} tokens${rate}${reason === "length" ? " · cut at the limit" : ""}`;
      timer ??= setTimeout(draw, pause);
    }
  } finally {
    if (timer !== null) {
      clearTimeout(timer);
      draw();
    }
  }
}

async function send(text) {
  const question = Object.assign(document.createElement("article"), { className: "user", textContent: text });
  const reply = byId("reply").content.firstElementChild.cloneNode(true);
  const conversation = history;
  const asked = { role: "user", content: text };
  byId("log").append(question, reply);
  reply.scrollIntoView();
  showError("");
  setRunning(new AbortController());
  try {
    const body = requestFor([...conversation, asked]);
    await write(reply, await call("v1/chat/completions", { method: "POST", body, signal: running.signal }));
  } catch (error) {
    if (error.name === "AbortError") reply.querySelector(".speed").append(" · stopped");
    else showError(error.message);
  }
  setRunning(null);
  const content = reply.querySelector(".content").textContent;
  if (content || reply.querySelector(".reasoning").textContent) {
    conversation.push(asked, { role: "assistant", content });
  } else if (conversation === history) {
    // Nothing came, so the message goes back to be sent again.
    question.remove();
    reply.remove();
    byId("prompt").value ||= text;
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = byId("prompt").value;
  if (running || !text.trim()) return;
  byId("prompt").value = "";
  send(text);
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  byId("log").replaceChildren();
  showError("");
});
byId("toggle").addEventListener("click", () => showSettings(byId("settings").hidden));
byId("settings").addEventListener("submit", (event) => event.preventDefault());
settings.key.addEventListener("change", showModel);
showModel();
