// The box in which a message is written, with its images.
import { newId } from "./conversation.js";
import { byId, fitToText, submitOnEnter } from "./dom.js";
import * as drafts from "./drafts.js";
import { readImage, showThumbnails } from "./images.js";
import * as library from "./library.js";
import { report, resolve } from "./notices.js";

const box = byId("prompt");
let conversation = null;
let attaching = Promise.resolve();

export const focus = () => box.focus({ preventScroll: true });

export function show(shown) {
  if (shown.id !== conversation?.id) {
    const typedEarly = conversation ? "" : box.value; // before the scripts had loaded
    box.value = drafts.open(shown.id);
    if (typedEarly && typedEarly !== box.value) drafts.set(shown.id, (box.value += typedEarly));
    fitToText(box);
  }
  conversation = shown;
  if (!conversation.running && document.activeElement === byId("stop")) focus();
  byId("stop").hidden = !conversation.running;
  showThumbnails(byId("attachments"), conversation.attachments, conversation.imageUrls, detach);
}

function detach(image) {
  conversation.set("attachments", conversation.attachments.filter(({ id }) => id !== image.id));
  library.save(conversation);
  resolve("request");
  focus();
}

async function attach(target, files) {
  const refused = [];
  for (const file of files) {
    try {
      const image = { id: newId(), name: file.name };
      target.imageUrls.set(image.id, await readImage(file));
      target.set("attachments", [...target.attachments, image]);
      library.save(target);
    } catch {
      refused.push(file.name);
    }
  }
  if (refused.length) report("request", `${refused.join(", ")} cannot be read as an image. Attach a PNG, JPEG, WebP or GIF.`);
}

function take(fileList) {
  const [target, files] = [conversation, [...fileList]];
  resolve("request");
  attaching = attaching.then(() => attach(target, files));
  focus();
}

// `ask(content, images)` returns a promise of the message being saved, or nothing if it cannot be sent.
export function start(ask, onInput) {
  byId("composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    focus();
    const target = conversation;
    await Promise.all([library.ready, attaching]);
    if (target !== conversation || !(box.value.trim() || conversation.attachments.length)) return;
    const saving = ask(box.value, conversation.attachments);
    if (!saving) return;
    drafts.clearAfter(conversation.id, saving);
    box.value = "";
    fitToText(box);
    if (!conversation.attachments.length) return;
    conversation.set("attachments", []);
    library.save(conversation);
  });
  box.addEventListener("input", () => {
    drafts.set(conversation.id, box.value);
    fitToText(box);
    onInput();
  });
}

submitOnEnter(box);
addEventListener("resize", () => fitToText(box));
// Stop has a place of its own beside Send, so the second click of a double click cannot land on it.
byId("stop").addEventListener("click", () => conversation.running?.controller.abort());
box.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) conversation.running?.controller.abort();
});
byId("composer").addEventListener("click", (event) => event.target.closest("button, input") || focus());
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", (event) => {
  take(event.target.files);
  event.target.value = "";
});
// Office programs put a picture of the copied text beside it, and the text is what is meant.
addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/html") && event.clipboardData.getData("text/plain"))) return;
  event.preventDefault();
  take(files);
});
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  take(event.dataTransfer.files);
});
