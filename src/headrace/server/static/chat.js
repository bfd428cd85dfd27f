// Joins the parts of the page. The open conversation's id is the address's fragment, so Back and bookmarks work.
import { answer, findObstacle } from "./answer.js";
import * as composer from "./composer.js";
import { isId, newId } from "./conversation.js";
import { byId } from "./dom.js";
import * as drafts from "./drafts.js";
import * as library from "./library.js";
import * as models from "./models.js";
import { clearToast, report, resolve, toast } from "./notices.js";
import { followEnd } from "./scrolling.js";
import * as sidebar from "./sidebar.js";
import { local } from "./storage.js";
import * as transcript from "./transcript.js";

let current = null;

function mayAsk(images) {
  const obstacle = findObstacle(current, images);
  resolve("request");
  if (obstacle && current.running) toast(obstacle);
  else if (obstacle) report("request", obstacle);
  return !obstacle;
}

function begin(question, options) {
  const saving = answer(current, question, transcript.showProgress, options);
  remember();
  clearToast();
  followEnd();
  composer.focus();
  return saving;
}

const questionOf = (reply) => current.path().find((message) => message.id === reply.parent);

const actions = {
  ask(content, images, parent = current.path().at(-1)?.id ?? null) {
    if (mayAsk(images)) return begin(current.add({ role: "user", parent, content, images }));
  },
  redo(reply, { continues } = {}) {
    if (mayAsk(questionOf(reply).images)) begin(questionOf(reply), { redone: reply, continues });
  },
  editQuestionOf: (reply) => transcript.edit(questionOf(reply)),
  newChat() {
    composer.focus();
    if (library.isBlank(current)) return;
    const left = current.id;
    go(newId());
    toast("The last conversation is kept in the list.", () => {
      go(left);
      composer.focus();
    });
  },
};

function draw() {
  transcript.show(current, actions);
  composer.show(current);
  sidebar.show(current);
  document.title = current.heading ? `${current.heading} · Headrace` : "Headrace";
}

// An address without a fragment opens the conversation that was used last.
function remember() {
  if (local.read("open") !== current.id) local.write("open", library.isBlank(current) ? undefined : current.id);
}

function open(id) {
  current = library.get(id);
  history.replaceState(null, "", `#${id}`);
  resolve("request");
  draw();
  library.ready.then(async () => {
    if (library.isUnreadable(current.id)) return open(newId());
    remember();
    models.prefer(current.path().findLast((message) => message.model)?.model);
    await library.loadImages(current);
    draw();
  });
}

function go(id) {
  history.pushState(null, "", `#${id}`);
  open(id);
}

// If the open conversation has been deleted, an empty one takes its place. What this tab had typed in it stays,
// unless it was this tab that deleted it.
library.onChange(() => {
  if (library.has(current)) draw();
  else open(drafts.peek(current.id) ? current.id : newId());
});
addEventListener("hashchange", () => open([location.hash.slice(1), current.id].find(isId)));
addEventListener("beforeunload", (event) => library.hasUnsaved() && event.preventDefault());
byId("new-chat").addEventListener("click", actions.newChat);
byId("settings").addEventListener("input", () => resolve("request"));
byId("model").addEventListener("change", () => resolve("request"));
composer.start(actions.ask, () => {
  remember();
  sidebar.drawCurrent();
});
open([location.hash.slice(1), local.read("open"), newId()].find(isId));
models.refresh();
