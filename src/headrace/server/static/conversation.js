// A conversation is a tree of messages. Editing or regenerating adds a sibling, so nothing is ever overwritten.
// Only the tab that made a message changes it, so two tabs' copies merge by keeping each message's later revision.
import { FORMAT_VERSION } from "./storage.js";

const STAMPED = ["title", "attachments"]; // of which the later change wins

// crypto.randomUUID is missing from pages without TLS.
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export const isId = (text) => /^[0-9a-f]{16}$/.test(text);

const NUMBERS = ["created", "revision", "numTokens", "numContinuedTokens", "numLeftOut", "tokensPerSecond"];
const isText = (value) => typeof value === "string";
const areImages = (images) => Array.isArray(images) && images.every((image) => isText(image?.id) && isText(image.name));

export function isReadable(record) {
  const roles = new Map([[null, "assistant"]]); // by id; a conversation begins with a question
  const isMessage = (message) =>
    isText(message?.content) &&
    [message.reasoning, message.model, message.error].every((field) => isText(field ?? "")) &&
    NUMBERS.every((field) => Number.isFinite(message[field] ?? 0)) &&
    areImages(message.images) &&
    roles.get(message.parent) === { user: "assistant", assistant: "user" }[message.role] &&
    roles.has(message.parent) &&
    !roles.has(message.id) &&
    roles.set(message.id, message.role);
  const isAnswered = (answered) => (message) => message.role !== "user" || answered.has(message.id);
  return (
    record?.version === FORMAT_VERSION &&
    isId(record.id) &&
    isText(record.title) &&
    areImages(record.attachments) &&
    Array.isArray(record.messages) &&
    record.messages.every(isMessage) &&
    record.messages.every(isAnswered(new Set(record.messages.map((message) => message.parent))))
  );
}

export class Conversation {
  title = ""; // if the user gave one
  attachments = []; // the {id, name} of each image in the draft
  imageUrls = new Map(); // by id; they are stored apart, and read when the conversation is opened
  running = null; // {reply, controller, phase} while this tab writes an answer

  #messages = new Map(); // by id, parents before their children
  #stamps = {};
  #chosen = null; // the id of a message on the branch that is shown
  #hasChosen = false; // until this tab picks a branch, it follows the other tabs

  constructor(id = newId()) {
    this.id = id;
  }

  get isEmpty() {
    return !this.#messages.size && !this.attachments.length;
  }

  get updated() {
    return [...this.#messages.values()].reduce((latest, message) => Math.max(latest, message.created), 0);
  }

  get heading() {
    const [first] = this.path();
    return this.title || first?.content.trim().slice(0, 80).replace(/\s+/g, " ") || first?.images[0]?.name || "";
  }

  set(field, value) {
    this[field] = value;
    this.#stamps[field] = Math.max(Date.now(), (this.#stamps[field] ?? 0) + 1);
  }

  add(fields) {
    const message = { id: newId(), created: Date.now(), revision: 0, content: "", images: [], ...fields };
    this.#messages.set(message.id, message);
    this.choose(message);
    return message;
  }

  change(message, fields) {
    Object.assign(message, fields);
    message.revision += 1;
  }

  choose(message) {
    this.#chosen = message.id;
    this.#hasChosen = true;
  }

  // The messages that are shown: those up to the chosen one, and then the latest child of each. Roles alternate.
  path() {
    const latestChild = new Map([...this.#messages.values()].map((message) => [message.parent, message]));
    const path = [];
    for (let at = this.#messages.get(this.#chosen); at; at = this.#messages.get(at.parent)) path.push(at);
    path.reverse();
    if (this.running) return path;
    for (let at; (at = latestChild.get(path.at(-1)?.id ?? null)); ) path.push(at);
    return path;
  }

  // A function from a message to its versions, without the answers that a later one has taken over.
  versions() {
    const all = [...this.#messages.values()];
    const replaced = new Set(all.map((message) => message.replaces));
    const children = new Map();
    for (const message of all) children.set(message.parent, [...(children.get(message.parent) ?? []), message]);
    return (message) =>
      children.get(message.parent).filter((one) => one === message || !replaced.has(one.id) || children.has(one.id));
  }

  search(words) {
    const texts = [this.title, ...Array.from(this.#messages.values(), (message) => message.content)];
    return texts.some((text) => text.toLowerCase().includes(words));
  }

  imageIds() {
    const images = [...this.attachments, ...[...this.#messages.values()].flatMap((message) => message.images)];
    return [...new Set(images.map((image) => image.id))];
  }

  absorb(record) {
    for (const message of record.messages) {
      const own = this.#messages.get(message.id);
      if (!own) this.#messages.set(message.id, message);
      else if (message.revision > own.revision) Object.assign(own, message);
    }
    for (const field of STAMPED) {
      if (!(record.stamps?.[field] > (this.#stamps[field] ?? 0))) continue;
      this[field] = record[field];
      this.#stamps[field] = record.stamps[field];
    }
    if (!this.#hasChosen) this.#chosen = record.chosen;
  }

  record() {
    const { id, title, attachments } = this;
    const messages = [...this.#messages.values()];
    return { version: FORMAT_VERSION, id, title, attachments, stamps: this.#stamps, chosen: this.#chosen, messages };
  }
}
