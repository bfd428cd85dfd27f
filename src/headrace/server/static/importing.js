// Reads back what "Export all" wrote. It merges as two tabs do, so it overwrites nothing and may be repeated.
import { isReadable } from "./conversation.js";
import { count } from "./dom.js";
import * as drafts from "./drafts.js";
import * as library from "./library.js";
import { report, resolve, toast } from "./notices.js";
import { isNewer } from "./storage.js";

// Any other address would be sent to the server, for it to fetch.
const isImage = (url) => typeof url === "string" && url.startsWith("data:image/");

function add(record) {
  const conversation = library.get(record.id);
  conversation.absorb(record);
  for (const id of conversation.imageIds()) {
    if (isImage(record.images?.[id])) conversation.imageUrls.set(id, record.images[id]);
  }
  if (typeof record.draft === "string" && record.draft) drafts.add(record.id, record.draft);
  return library.save(conversation);
}

export async function importAll(file) {
  const contents = await file.text().then(JSON.parse).catch(() => null);
  resolve("import");
  if (isNewer(contents)) return report("import", `${file.name} is from a newer version of Headrace. Upgrade to import it.`);
  if (!Array.isArray(contents?.conversations)) {
    return report("import", `${file.name} cannot be imported. Choose a whole file that “Export all” wrote.`);
  }
  await library.ready;
  const records = contents.conversations.filter((record) => isReadable(record) && !library.isUnreadable(record.id));
  for (const record of records) await add(record);
  toast(`Imported ${count(records.length, "conversation")}.`);
  const numPassedOver = contents.conversations.length - records.length;
  if (!numPassedOver) return;
  report("import", `${count(numPassedOver, "conversation")} in ${file.name} cannot be read: damaged, or from a newer version.`);
}
