// The list of conversations. On a narrow screen it is a drawer over the page.
import { byId, count, fromTemplate, setText } from "./dom.js";
import * as drafts from "./drafts.js";
import { exportAll, exportMarkdown } from "./exporting.js";
import { importAll } from "./importing.js";
import * as library from "./library.js";
import { toast } from "./notices.js";

const isNarrow = matchMedia("(max-width: 56rem)");
let rows = new Map(); // by conversation
let current = null;
let lastDeletion = null; // {restorers, wasOpen, isOffered}

export function showDrawer(isOpen) {
  const wasOpen = byId("chat").inert;
  document.body.classList.toggle("drawer-open", isOpen);
  byId("chat").inert = isOpen;
  byId("open-list").setAttribute("aria-expanded", isOpen);
  if (isOpen !== wasOpen) byId(isOpen ? "close-list" : "open-list").focus();
}

export function show(open = current) {
  current = open;
  const [all, words] = [library.list(), byId("search").value.trim().toLowerCase()];
  const listed = words ? all.filter((conversation) => conversation.search(words)) : all;
  const [before, list] = [rows, byId("conversations")];
  rows = new Map(listed.map((conversation) => [conversation, before.get(conversation) ?? createRow(conversation)]));
  for (const [conversation, row] of before) if (!rows.has(conversation)) row.remove();
  let next = list.firstElementChild;
  for (const [conversation, row] of rows) {
    if (row === next) next = row.nextElementSibling;
    else list.insertBefore(row, next);
    drawRow(row, conversation);
  }
  setText(byId("no-conversations"), listed.length ? "" : words ? "Nothing matches." : "Your conversations will be listed here.");
  byId("export-all").disabled = !all.length && !library.unreadableRecords().length;
  byId("delete-all").disabled = !all.length;
}

export function drawCurrent() {
  if (rows.has(current) && !library.isBlank(current)) drawRow(rows.get(current), current);
  else show();
}

function drawRow(row, conversation) {
  const link = row.querySelector("a");
  setText(link, conversation.heading || `Draft: ${drafts.peek(conversation.id).trim().slice(0, 80) || "an image"}`);
  link.ariaCurrent = conversation === current ? "page" : null;
  row.classList.toggle("running", Boolean(conversation.running));
}

function createRow(conversation) {
  const row = fromTemplate("row");
  const link = Object.assign(row.querySelector("a"), { href: `#${conversation.id}`, id: `link-${conversation.id}` });
  link.onclick = () => showDrawer(false);
  for (const button of row.querySelectorAll("button")) button.setAttribute("aria-describedby", link.id);
  row.querySelector(".export").onclick = () => exportMarkdown(conversation);
  // The next row moves under the pointer, so the second click of a double click would delete that too.
  row.querySelector(".delete").onclick = (event) => void (event.detail < 2 && remove([conversation]));
  row.querySelector(".rename").onclick = () => {
    const title = prompt("Name of the conversation", conversation.heading);
    if (title === null) return;
    conversation.set("title", title.trim());
    library.save(conversation);
  };
  return row;
}

// A deletion joins one that can still be undone, since it takes the place of its offer.
async function remove(conversations) {
  let wasOpen = conversations.includes(current) && current;
  const restorers = await Promise.all(conversations.map(library.remove));
  if (lastDeletion?.isOffered()) {
    restorers.push(...lastDeletion.restorers);
    wasOpen ||= lastDeletion.wasOpen;
  }
  showDrawer(false);
  const isOffered = toast(`Deleted ${count(restorers.length, "conversation")}.`, () => {
    for (const restore of restorers) restore();
    if (wasOpen) location.hash = wasOpen.id;
    byId("prompt").focus();
  });
  lastDeletion = { restorers, wasOpen, isOffered };
  byId("prompt").focus();
}

byId("open-list").addEventListener("click", () => showDrawer(true));
for (const id of ["close-list", "backdrop"]) byId(id).addEventListener("click", () => showDrawer(false));
byId("sidebar").addEventListener("keydown", (event) => event.key === "Escape" && showDrawer(false));
isNarrow.addEventListener("change", () => showDrawer(false));
byId("search").addEventListener("input", () => show());
byId("import").addEventListener("click", () => byId("import-file").click());
byId("import-file").addEventListener("change", ({ target }) => {
  if (target.files.length) importAll(target.files[0]);
  target.value = "";
  showDrawer(false);
});
byId("export-all").addEventListener("click", exportAll);
byId("delete-all").addEventListener("click", () => {
  const all = library.list();
  if (confirm(`Delete ${count(all.length, "conversation")} from this browser?`)) remove(all);
});
