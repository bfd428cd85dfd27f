// The model picker, which lists the server's models that can chat.
import { json } from "./api.js";
import { byId } from "./dom.js";
import { retryPlainTexts } from "./markdown.js";
import { report, resolve } from "./notices.js";
import { showSettings } from "./settings.js";
import { local } from "./storage.js";

const picker = byId("model");
let cards = [];
let wanted = local.read("model");
let latestRequest = null;

// A server that does not say what a model can do is left to refuse by itself.
export const can = (card, capability) => card?.capabilities?.includes(capability) ?? true;
export const withoutOwner = (name) => name.split("/").findLast(Boolean) ?? name;
export const chosen = () => cards.find((card) => card.id === picker.value);

export function prefer(name) {
  wanted = name ?? wanted;
  if (cards.some((card) => card.id === wanted)) picker.value = wanted;
}

function show(listed) {
  const namesOf = (some) => JSON.stringify(some.map((card) => card.id));
  const isSame = namesOf(listed) === namesOf(cards); // then an open list stays open
  cards = listed;
  if (isSame) return;
  // On a phone there is room only for the start of a name, so the owner is left out where that is no loss.
  const isUnique = (card) => cards.every((other) => other === card || withoutOwner(other.id) !== withoutOwner(card.id));
  const options = cards.map((card) => new Option(isUnique(card) ? withoutOwner(card.id) : card.id, card.id));
  picker.replaceChildren(...(cards.length ? options : [new Option("No model")]));
  picker.disabled = !cards.length;
  picker.selectedIndex = Math.max(0, cards.findIndex((card) => card.loaded));
  prefer();
}

// With `isQuiet` a failure is not reported, since the answer that is being asked for will show it.
export async function refresh({ signal, isQuiet = false } = {}) {
  if (isQuiet) resolve("server");
  const request = (latestRequest = json("v1/models", null, signal));
  try {
    const { data } = await request;
    show(data.filter((card) => can(card, "completion")));
    if (cards.length) resolve("server");
    else report("server", "This server has no model that can chat. Get one with “headrace pull”, and serve it.");
    retryPlainTexts();
  } catch (error) {
    if (request !== latestRequest || isQuiet) return;
    report("server", error.message);
    if (error.code === "invalid_api_key") showSettings(true, "key");
  }
}

picker.addEventListener("change", () => {
  wanted = picker.value;
  local.write("model", wanted);
});
byId("settings").elements.key.addEventListener("change", () => refresh());
for (const event of ["focus", "online"]) addEventListener(event, () => refresh());
