// The messages of the open conversation.
import { byId, setText } from "./dom.js";
import * as library from "./library.js";
import { QuestionView } from "./question_view.js";
import { ReplyView } from "./reply_view.js";
import { followEnd } from "./scrolling.js";

const MIN_PAUSE_MS = 100; // between two drawings of an answer that is being written

const log = byId("log");
let conversation = null;
let views = new Map(); // by message
let drawLast = null;
let timer = null;
let pause = 0;

export const edit = (message) => views.get(message).edit();

// Messages that stay keep their nodes, and with them the focus, the selection and an open editor.
export function show(shown, actions) {
  if (shown !== conversation) followEnd();
  conversation = shown;
  const [path, versionsOf, before] = [conversation.path(), conversation.versions(), views];
  const create = (message) => new (message.role === "user" ? QuestionView : ReplyView)(conversation, message, actions);
  views = new Map(path.map((message) => [message, before.get(message) ?? create(message)]));
  for (const [message, view] of before) if (!views.has(message)) view.node.remove();
  drawLast = null;
  path.forEach((message, index) => {
    const view = views.get(message);
    if (!view.node.isConnected) log.append(view.node);
    drawLast = () => view.draw({ isLast: index === path.length - 1, numEarlierTurns: Math.floor(index / 2) });
    drawLast();
    drawVersions(view.node.querySelector(".versions"), message, versionsOf(message));
  });
  byId("welcome").hidden = path.length > 0;
}

// Drawing for each token of a fast stream would take a core from the engine, and leave no time for a click on Stop.
// So tokens gather between drawings, and a drawing is followed by a pause many times as long.
export function showProgress() {
  if (document.hidden) return;
  timer ??= setTimeout(() => {
    const started = performance.now();
    timer = null;
    drawLast?.();
    log.getBoundingClientRect(); // lays the page out now, so that the pause counts that too
    pause = Math.max(MIN_PAUSE_MS, 8 * (performance.now() - started));
  }, pause);
}

function drawVersions(node, message, versions) {
  node.hidden = versions.length < 2 || Boolean(conversation.running);
  if (node.hidden) return;
  const index = versions.indexOf(message);
  setText(node.querySelector("span"), `${index + 1} of ${versions.length}`);
  for (const [selector, step] of [[".previous", -1], [".next", 1]]) {
    const other = versions.at((index + step) % versions.length);
    node.querySelector(selector).onclick = () => {
      conversation.choose(other);
      library.save(conversation);
      views.get(other).node.querySelector(selector).focus();
    };
  }
}
