// Conversations and their images in IndexedDB, which has room for far more than localStorage.
import { isReadable } from "./conversation.js";
import { FORMAT_VERSION, isNewer } from "./storage.js";

let opening = null;

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

// An image's key is [its conversation's id, its own id]. An array sorts after every string.
const imagesOf = (id) => IDBKeyRange.bound([id], [id, []]);

async function open() {
  const request = indexedDB.open("headrace", FORMAT_VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("images");
  };
  const database = await resultOf(request);
  // A newer page in another tab waits for this connection to close.
  database.onversionchange = database.onclose = () => {
    database.close();
    opening = null;
  };
  return database;
}

// Resolves once the transaction has been committed, since a full disk shows only then.
async function transact(mode, work) {
  const database = await (opening ??= open()).catch((error) => {
    opening = null;
    throw error;
  });
  const transaction = database.transaction(["conversations", "images"], mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const working = work(transaction.objectStore("conversations"), transaction.objectStore("images"));
  return (await Promise.all([working, committed]))[0];
}

export const readAll = () => transact("readonly", (records) => resultOf(records.getAll()));
export const read = (id) => transact("readonly", (records) => resultOf(records.get(id)));

export function readImages(conversation) {
  return transact("readonly", async (_, images) => {
    for (const id of conversation.imageIds().filter((id) => !conversation.imageUrls.has(id))) {
      const url = await resultOf(images.get([conversation.id, id]));
      if (url) conversation.imageUrls.set(id, url);
    }
  });
}

// Reading, merging and writing are one transaction, so no other tab's write can come between them.
// Images follow in a second one, so that the text is kept when they do not fit.
export async function write(conversation) {
  const missing = await transact("readwrite", async (records, images) => {
    const stored = await resultOf(records.get(conversation.id));
    if (isNewer(stored)) throw new DOMException("", "VersionError");
    if (isReadable(stored)) conversation.absorb(stored);
    records.put(conversation.record());
    const wanted = new Set(conversation.imageIds());
    for (const key of await resultOf(images.getAllKeys(imagesOf(conversation.id)))) {
      if (!wanted.delete(key[1])) images.delete(key);
    }
    return [...wanted].filter((id) => conversation.imageUrls.has(id));
  });
  if (!missing.length) return;
  await transact("readwrite", async (_, images) => {
    for (const id of missing) images.put(conversation.imageUrls.get(id), [conversation.id, id]);
  });
}

export function remove(id) {
  return transact("readwrite", async (records, images) => {
    if (isNewer(await resultOf(records.get(id)))) return;
    records.delete(id);
    images.delete(imagesOf(id));
  });
}
