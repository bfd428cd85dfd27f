// Saves conversations as files.
import { element } from "./dom.js";
import * as drafts from "./drafts.js";
import * as library from "./library.js";
import { describeEnding } from "./reply_view.js";
import { FORMAT_VERSION } from "./storage.js";

function download(name, type, parts) {
  const href = URL.createObjectURL(new Blob(parts, { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// The branch that is shown, to be read.
export async function exportMarkdown(conversation) {
  await library.loadImages(conversation);
  const picture = ({ id, name }) => `![${name.replace(/[[\]\\]/g, "\\$&")}](${conversation.imageUrls.get(id) ?? ""})`;
  const section = (message) => {
    if (message.role === "user") return ["## You", ...message.images.map(picture), message.content];
    const reasoning = message.reasoning?.trim().replace(/^(?=[^])/gm, "> ");
    const ending = describeEnding(message);
    return [`## ${message.model ?? "Model"}`, reasoning, message.content, ending && `*${ending}*`];
  };
  const draft = [...conversation.attachments.map(picture), drafts.peek(conversation.id)].filter(Boolean);
  const title = conversation.heading || "Draft";
  const blocks = [`# ${title}`, ...conversation.path().flatMap(section), draft.length && "## Draft", ...draft];
  const name = title.match(/[\p{L}\p{M}\p{N}]+/gu)?.join("-").slice(0, 60) ?? "conversation";
  download(`${name}.md`, "text/markdown", [blocks.filter(Boolean).join("\n\n"), "\n"]);
}

// Everything, with every version of each message. It is written in pieces, since a string holds only 512 MB.
export async function exportAll() {
  await library.whenIdle();
  const pieces = library.unreadableRecords().map((record) => JSON.stringify(record));
  for (const conversation of library.list()) {
    await library.loadImages(conversation);
    const images = Object.fromEntries(conversation.imageIds().map((id) => [id, conversation.imageUrls.get(id)]));
    pieces.push(JSON.stringify({ ...conversation.record(), draft: drafts.peek(conversation.id), images }));
  }
  const separated = pieces.flatMap((piece, index) => [index ? ",\n" : "\n", piece]);
  download("headrace-chats.json", "application/json", [`{"version":${FORMAT_VERSION},"conversations":[`, ...separated, "\n]}\n"]);
}
