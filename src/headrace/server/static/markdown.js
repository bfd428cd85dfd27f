// Shows answers as Markdown, which the server renders and sanitises. Until it has, or if it cannot, they are plain text.
// One request at a time serves all the answers that have changed. Of a growing answer it carries only the last blocks.
import { json } from "./api.js";
import { copy } from "./clipboard.js";
import { element, fromTemplate, setText } from "./dom.js";

const MAX_TEXTS = 64; // the route's limits
const MAX_CHARACTERS = 200_000;
const MIN_PAUSE_MS = 150;
const MAX_PAUSE_MS = 3000;
const PAUSE_FACTOR = 8; // a pause is this many times as long as the work before it, which leaves the cores to the engine
const LATE_MS = 1000; // after which new text is shown plain
const TIMEOUT_MS = 20_000;

// The content security policy lets no other string become HTML.
const policy = window.trustedTypes?.createPolicy("sanitised", { createHTML: (html) => html });

const waiting = new Set();
const failed = new Set();
let timer = null;
let isBusy = false;
let isDown = false;
let nextAt = 0;

export class MarkdownView {
  #node;
  #text = "";
  #isFinal = false;
  #blocks = []; // {html, node} for each child but the plain one
  #numSettledBlocks = 0;
  #numSettledCharacters = 0;
  #plain = element("div", { className: "plain" });
  #isPlain = true;

  constructor(node) {
    this.#node = node;
  }

  // Each text begins with the one before.
  show(text, isFinal) {
    text = text.replace(/\r\n?/g, "\n");
    if (text === this.#text && isFinal === this.#isFinal) return;
    [this.#text, this.#isFinal] = [text, isFinal];
    if (!text) return;
    if (this.#isPlain || isDown) this.showPlain();
    waiting.add(this);
    schedule(isFinal);
  }

  get isConnected() {
    return this.#node.isConnected;
  }

  showPlain() {
    for (const { node } of this.#blocks.splice(this.#numSettledBlocks)) node.remove();
    setText(this.#plain, this.#text.slice(this.#numSettledCharacters));
    if (!this.#plain.parentNode) this.#node.append(this.#plain);
    this.#isPlain = true;
  }

  // The text to send, and a function that takes its rendering. A finished answer goes whole, for its link references.
  job() {
    const isWhole = this.#isFinal && this.#text.length <= MAX_CHARACTERS;
    const [start, firstBlock] = isWhole ? [0, 0] : [this.#numSettledCharacters, this.#numSettledBlocks];
    const text = this.#text.slice(start);
    const finish = (rendered) => {
      if (!rendered) return this.showPlain();
      const settled = parse(rendered.settled);
      const settledLines = text.split("\n", rendered.num_settled_lines);
      this.#replaceFrom(firstBlock, [...settled, ...parse(rendered.rest)]);
      this.#numSettledBlocks = firstBlock + settled.length;
      this.#numSettledCharacters = settledLines.reduce((sum, line) => sum + line.length + 1, start);
    };
    return { view: this, text, finish };
  }

  // Blocks that have not changed keep their nodes, and so the reader's selection.
  #replaceFrom(first, nodes) {
    this.#plain.remove();
    this.#isPlain = false;
    for (const { node } of this.#blocks.splice(first + nodes.length)) node.remove();
    nodes.forEach((fresh, offset) => {
      const [old, html] = [this.#blocks[first + offset], fresh.outerHTML];
      if (old?.html === html) return;
      const node = decorate(fresh);
      if (old) old.node.replaceWith(node);
      else this.#node.append(node);
      this.#blocks[first + offset] = { html, node };
    });
  }
}

function parse(html) {
  return [...element("template", { innerHTML: policy?.createHTML(html) ?? html }).content.children];
}

// Code gets its language and a button to copy it. Code and tables scroll sideways, by the keyboard too.
function decorate(block) {
  const holder = element("div", {}, block);
  for (const pre of holder.querySelectorAll("pre")) {
    const frame = fromTemplate("code");
    const button = frame.querySelector("button");
    frame.querySelector("span").textContent = pre.firstElementChild.className.replace("language-", "");
    pre.firstElementChild.removeAttribute("class");
    button.onclick = () => copy(pre.textContent.replace(/\n$/, ""), button);
    pre.tabIndex = 0;
    pre.replaceWith(frame);
    frame.append(pre);
  }
  for (const table of holder.querySelectorAll("table")) {
    const frame = element("div", { className: "table", tabIndex: 0 });
    table.replaceWith(frame);
    frame.append(table);
  }
  for (const link of holder.querySelectorAll("a")) link.title = link.href;
  return holder.firstElementChild;
}

export function retryPlainTexts() {
  for (const view of failed) waiting.add(view);
  failed.clear();
  schedule(true);
}

function schedule(isUrgent) {
  if (isUrgent) nextAt = 0;
  if (isBusy || !waiting.size) return;
  clearTimeout(timer);
  timer = setTimeout(renderWaiting, nextAt - performance.now());
}

// The latest answers come first, since they are the ones in view.
function takeJobs() {
  const jobs = [];
  let room = MAX_CHARACTERS;
  for (const view of [...waiting].reverse()) {
    const job = view.job();
    const isPossible = view.isConnected && job.text.length <= MAX_CHARACTERS;
    if (isPossible && (job.text.length > room || jobs.length === MAX_TEXTS)) break;
    waiting.delete(view);
    if (isPossible) jobs.push(job);
    else view.showPlain();
    room -= isPossible ? job.text.length : 0;
  }
  return jobs;
}

async function renderWaiting() {
  const [jobs, started] = [takeJobs(), performance.now()];
  if (!jobs.length) return;
  const giveUp = () => {
    isDown = true;
    for (const view of [...jobs.map((job) => job.view), ...waiting]) view.showPlain();
  };
  const lateness = setTimeout(giveUp, LATE_MS);
  isBusy = true;
  nextAt = waiting.size ? 0 : Infinity;
  try {
    const { rendered } = await json("markdown", { texts: jobs.map((job) => job.text) }, AbortSignal.timeout(TIMEOUT_MS));
    jobs.forEach((job, index) => job.finish(rendered[index]));
    document.body.getBoundingClientRect(); // lays the page out now, so that the pause counts that too
    isDown = false;
  } catch {
    giveUp();
    for (const job of jobs) failed.add(job.view);
  }
  clearTimeout(lateness);
  isBusy = false;
  const pause = isDown ? MAX_PAUSE_MS : Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * (performance.now() - started));
  nextAt = Math.min(nextAt, performance.now() + Math.min(pause, MAX_PAUSE_MS));
  schedule(false);
}
