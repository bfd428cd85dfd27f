// Small values in localStorage and sessionStorage, and the rules that hold for everything that the page stores.
import { report, resolve } from "./notices.js";

// Every stored record carries this. A record with a higher one is neither read, overwritten nor deleted.
export const FORMAT_VERSION = 1;
export const isNewer = (record) => record?.version > FORMAT_VERSION;

const PREFIX = "headrace.";

export function describeFailure(error, what) {
  if (error?.name === "VersionError") {
    return `${what} cannot be saved, because a newer version of Headrace has stored its own here.`;
  }
  if (error?.name === "QuotaExceededError") return `The browser's storage is full, so ${what.toLowerCase()} cannot be saved.`;
  return `The browser's storage is blocked, so ${what.toLowerCase()} cannot be saved.`;
}

class Area {
  #name;
  #unsaved = new Set();

  // Where storage is blocked, even reading window.localStorage throws, so it is looked up at each use.
  constructor(name) {
    this.#name = name;
  }

  read(key) {
    const record = this.#record(key);
    return record?.version === FORMAT_VERSION ? record.value : undefined;
  }

  // Writing undefined removes the key. The result is false if the value could not be stored.
  write(key, value) {
    try {
      if (isNewer(this.#record(key))) throw new DOMException("", "VersionError");
      if (value === undefined) window[this.#name].removeItem(PREFIX + key);
      else window[this.#name].setItem(PREFIX + key, JSON.stringify({ version: FORMAT_VERSION, value }));
      this.#unsaved.delete(key);
    } catch (error) {
      if (value !== undefined) {
        this.#unsaved.add(key);
        report("values", `${describeFailure(error, "Drafts and settings")} They last until this tab is reloaded.`);
      }
    }
    if (!local.#unsaved.size && !session.#unsaved.size) resolve("values");
    return !this.#unsaved.has(key);
  }

  keys() {
    try {
      const ours = Object.keys(window[this.#name]).filter((key) => key.startsWith(PREFIX));
      return ours.map((key) => key.slice(PREFIX.length));
    } catch {
      return [];
    }
  }

  // Calls `listener` when another tab has changed the key.
  watch(key, listener) {
    addEventListener("storage", (event) => event.key === PREFIX + key && listener());
  }

  #record(key) {
    try {
      return JSON.parse(window[this.#name].getItem(PREFIX + key));
    } catch {
      return null;
    }
  }
}

export const local = new Area("localStorage");
export const session = new Area("sessionStorage");
