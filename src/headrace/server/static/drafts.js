// Text that has been typed and not sent. It is written at each keystroke, synchronously, so no reload can lose it.
// A draft's name is its conversation's id, followed for an edit by a dot and the message's id.
// Two tabs may type under one name. So localStorage holds a list, in which a tab replaces only the text that it showed,
// and sessionStorage remembers which text is this tab's.
import { local, session } from "./storage.js";

const PREFIX = "draft.";
const shown = new Map();
const stale = new Map(); // this tab's last stored text, for each name whose later texts could not be stored

function storedTexts(name) {
  const texts = local.read(PREFIX + name);
  return Array.isArray(texts) ? texts.map(String) : [];
}

function store(name, before, text) {
  const ours = [before, text, stale.get(name)];
  const texts = [...storedTexts(name).filter((other) => !ours.includes(other)), text].filter(Boolean);
  if (local.write(PREFIX + name, texts.length ? texts : undefined)) stale.delete(name);
  else if (!stale.has(name)) stale.set(name, before);
  session.write(PREFIX + name, text || undefined);
}

export const peek = (name) => shown.get(name) || String(session.read(PREFIX + name) ?? storedTexts(name).at(-1) ?? "");

export function open(name) {
  shown.set(name, peek(name));
  return shown.get(name);
}

export function set(name, text) {
  store(name, shown.get(name), text);
  shown.set(name, text);
}

// Stores a text from elsewhere. It is shown only where there is no other.
export function add(name, text) {
  local.write(PREFIX + name, [...new Set([text, ...storedTexts(name)])]);
}

// A text that was sent stays stored until its conversation has been written.
export async function clearAfter(name, saving) {
  const sent = shown.get(name);
  shown.set(name, "");
  await saving;
  store(name, sent, shown.get(name));
}

function names() {
  const keys = [...local.keys(), ...session.keys()].filter((key) => key.startsWith(PREFIX));
  return [...new Set([...keys.map((key) => key.slice(PREFIX.length)), ...shown.keys()])];
}

export const conversationIds = () => names().map((name) => name.split(".")[0]);
export const hasUnsaved = () => [...stale.keys()].some((name) => shown.get(name));

// Returns a function that puts them back.
export function removeAllOf(conversationId) {
  const removed = names()
    .filter((name) => name.split(".")[0] === conversationId)
    .map((name) => [name, [...storedTexts(name), peek(name)]]);
  for (const [name] of removed) {
    shown.delete(name);
    for (const area of [local, session]) area.write(PREFIX + name, undefined);
  }
  return () => {
    for (const [name, texts] of removed) {
      for (const text of texts) store(name, null, text);
      shown.set(name, texts.at(-1));
    }
  };
}
