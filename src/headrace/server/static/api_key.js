// The API key. It lasts as long as the tab, unless the user asks for it to be remembered.
import { byId } from "./dom.js";
import { local, session } from "./storage.js";

const { key: field, remember } = byId("settings").elements;

remember.checked = local.read("key") !== undefined;
field.value = session.read("key") ?? local.read("key") ?? "";

const key = () => field.value.trim();

field.addEventListener("input", () => {
  session.write("key", key() || undefined);
  if (remember.checked) local.write("key", key() || undefined);
});
remember.addEventListener("change", () => local.write("key", (remember.checked && key()) || undefined));
local.watch("key", () => {
  if (local.read("key") === undefined) remember.checked = false;
});

// A header's value is bytes, and fetch throws on any other character. The server compares the key's UTF-8.
export function keyHeaders() {
  const bytes = Array.from(new TextEncoder().encode(key()), (byte) => (byte < 32 || byte === 127 ? 63 : byte));
  return key() ? { Authorization: `Bearer ${bytes.map((byte) => String.fromCharCode(byte)).join("")}` } : {};
}

export function explainRefusal() {
  if (!key()) return "This server needs its API key. Enter it in the settings.";
  const [odd] = key().match(/[^ -~]/u) ?? [];
  if (!odd) return "The API key is wrong. Correct it in the settings.";
  const code = odd.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return `The API key is wrong. It has the character ${odd} (U+${code}), which copying may have put there. Correct it in the settings.`;
}
