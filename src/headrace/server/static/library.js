// The conversations in memory, kept in step with the database and with other tabs.
// Memory is what the page shows, so a failure of storage takes nothing off the screen.
import { Conversation, isId, isReadable } from "./conversation.js";
import * as database from "./database.js";
import { count } from "./dom.js";
import * as drafts from "./drafts.js";
import { report, resolve } from "./notices.js";
import { describeFailure, isNewer } from "./storage.js";

const conversations = new Map();
const unsaved = new Set();
const unreadable = new Map(); // records by id, which are left as they are
const listeners = [];
let queue = Promise.resolve();
let otherTabs = { postMessage() {} };
try {
  otherTabs = new BroadcastChannel("headrace");
} catch {
  // Firefox refuses where storage is blocked, and then there is nothing to tell other tabs.
}

export const onChange = (listener) => listeners.push(listener);
export const has = (conversation) => conversations.get(conversation.id) === conversation;
export const isUnreadable = (id) => unreadable.has(id);
export const unreadableRecords = () => [...unreadable.values()];
export const hasUnsaved = () => unsaved.size > 0 || drafts.hasUnsaved();
export const isBlank = (conversation) => conversation.isEmpty && !drafts.peek(conversation.id).trim();
export const whenIdle = () => queue;
const notify = () => listeners.forEach((listener) => listener());

export function get(id) {
  if (!conversations.has(id)) conversations.set(id, new Conversation(id));
  return conversations.get(id);
}

// The latest first, after those that are only a draft.
export function list() {
  const dated = [...conversations.values()].filter((one) => !isBlank(one)).map((one) => [one.updated || Date.now(), one]);
  return dated.sort((a, b) => b[0] - a[0]).map(([, conversation]) => conversation);
}

// The database's work is done in order, and never rejects.
function enqueue(work) {
  queue = queue.then(work).catch((error) => {
    const remedy = error?.name === "QuotaExceededError" ? "Delete some to make room, or export" : "Export";
    report("database", `${describeFailure(error, "Conversations")} ${remedy} what you want to keep before you leave.`);
  });
  return queue;
}

function take(record) {
  if (isReadable(record)) get(record.id).absorb(record);
  else unreadable.set(record.id, record);
}

export const ready = enqueue(async () => {
  drafts.conversationIds().filter(isId).forEach(get);
  (await database.readAll()).forEach(take);
  if (!unreadable.size) return;
  const cause = unreadableRecords().some(isNewer) ? "saved by a newer version of Headrace" : "damaged";
  report("unreadable", `Not shown, and left untouched: ${count(unreadable.size, "conversation")} ${cause}.`);
}).then(notify);

export function loadImages(conversation) {
  if (conversation.imageIds().every((id) => conversation.imageUrls.has(id))) return Promise.resolve();
  return enqueue(() => database.readImages(conversation));
}

export function save(conversation) {
  if (!has(conversation)) return queue; // it has been deleted
  notify();
  return enqueue(async () => {
    try {
      await database.write(conversation);
      unsaved.delete(conversation);
    } catch (error) {
      unsaved.add(conversation);
      throw error;
    } finally {
      otherTabs.postMessage(conversation.id);
    }
    if (!unsaved.size) resolve("database");
  });
}

// Resolves to a function that brings the conversation back.
export async function remove(conversation) {
  conversation.running?.controller.abort();
  conversations.delete(conversation.id);
  const restoreDrafts = drafts.removeAllOf(conversation.id);
  notify();
  await loadImages(conversation);
  await enqueue(async () => {
    unsaved.delete(conversation);
    await database.remove(conversation.id);
    otherTabs.postMessage(conversation.id);
    if (!unsaved.size) resolve("database");
  });
  for (const waiting of [...unsaved]) save(waiting); // there may be room for it now
  return () => {
    conversations.set(conversation.id, conversation);
    restoreDrafts();
    save(conversation);
  };
}

otherTabs.onmessage = async ({ data: id }) => {
  await enqueue(async () => {
    const [record, own] = [await database.read(id), conversations.get(id)];
    if (record) take(record);
    else if (!own?.running && !unsaved.has(own)) conversations.delete(id);
    if (record && own) await database.readImages(own);
  });
  notify();
};
