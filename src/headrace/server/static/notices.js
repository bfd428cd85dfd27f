// What the page tells its user: problems that last, passing remarks, and words for a screen reader.
import { button, byId, fromTemplate, setText } from "./dom.js";

const TOAST_MS = 10_000;
const problems = new Map();
let toastTimer = null;

// A subject has one notice. One that was dismissed stays so until its text changes or the problem is resolved.
export function report(subject, text) {
  if (problems.get(subject)?.text === text) return;
  resolve(subject);
  const node = fromTemplate("notice");
  node.querySelector("p").textContent = text;
  node.querySelector("button").onclick = () => {
    node.remove();
    byId("prompt").focus();
  };
  problems.set(subject, { text, node });
  byId("notices").append(node);
}

export function resolve(subject) {
  problems.get(subject)?.node.remove();
  problems.delete(subject);
}

// Returns a function that tells whether it is still shown.
export function toast(text, undo) {
  const node = byId("toast");
  const undoOnce = () => {
    node.replaceChildren();
    undo();
  };
  // It stays for as long as someone is about to use it.
  const expire = () => {
    if (node.matches(":hover, :focus-within")) toastTimer = setTimeout(expire, TOAST_MS);
    else node.replaceChildren();
  };
  node.replaceChildren(text, ...(undo ? [button("Undo", undoOnce)] : []));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(expire, TOAST_MS);
  const { firstChild } = node;
  return () => firstChild.isConnected;
}

export const clearToast = () => byId("toast").replaceChildren();
export const announce = (text) => setText(byId("announcer"), text);
