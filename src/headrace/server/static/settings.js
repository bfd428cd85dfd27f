// The settings panel: its values are stored as typed, and checked before each request.
import { byId, element } from "./dom.js";
import { local } from "./storage.js";

const form = byId("settings");
const fields = form.elements;

// These are text fields, because a browser's number field drops the comma of "0,7" and so reads 7.
const decimal = (text) => (/^(\d+[.,]?\d*|[.,]\d+)$/.test(text) ? Number(text.replace(",", ".")) : NaN);
const whole = (text) => (/^-?\d+$/.test(text) && Number.isSafeInteger(Number(text)) ? Number(text) : NaN);
const NUMBERS = {
  temperature: { read: decimal, allows: (value) => value >= 0, wanted: "a number from 0 up, such as 0.7" },
  top_p: { read: decimal, allows: (value) => value > 0 && value <= 1, wanted: "a number above 0 and at most 1" },
  top_k: { read: whole, allows: (value) => value >= -1, wanted: "a whole number, or 0 for no limit" },
  repetition_penalty: { read: decimal, allows: (value) => value > 0, wanted: "a number above 0, such as 1.1" },
  max_tokens: { read: whole, allows: (value) => value >= 1, wanted: "a whole number from 1 up, in digits only" },
  seed: { read: whole, allows: () => true, wanted: "a whole number of at most 15 digits" },
};

const typed = (name) => fields[name].value.normalize("NFKC").trim();

// Marks the field, and returns what is wrong with it, if anything is.
function check(name) {
  const { read, allows, wanted } = NUMBERS[name];
  const value = read(typed(name));
  const isValid = !typed(name) || (Number.isFinite(value) && allows(value));
  const label = fields[name].labels[0].textContent;
  const problem = isValid ? "" : `${label} is “${typed(name)}”, but must be ${wanted}. Correct it, or leave it empty.`;
  fields[name].setAttribute("aria-invalid", !isValid);
  byId(`${name}-problem`).textContent = isValid ? "" : `Must be ${wanted}.`;
  return problem;
}

export function showSettings(isShown, fieldName) {
  form.hidden = !isShown;
  byId("toggle-settings").setAttribute("aria-expanded", isShown);
  if (fieldName) fields[fieldName].scrollIntoView({ block: "center" });
}

// The first problem, which is brought into view, or "".
export function findProblem() {
  const [name] = Object.keys(NUMBERS).filter(check);
  if (!name) return "";
  showSettings(true, name);
  return check(name);
}

export const systemMessage = () => fields.system.value.trim();

export function samplingFields() {
  const given = Object.keys(NUMBERS).filter(typed);
  const body = Object.fromEntries(given.map((name) => [name, NUMBERS[name].read(typed(name))]));
  if (fields.thinking.value) body.chat_template_kwargs = { enable_thinking: fields.thinking.value === "on" };
  return body;
}

// Each has a key of its own, so that two tabs can change different ones.
for (const name of ["system", "thinking", ...Object.keys(NUMBERS)]) {
  const field = fields[name];
  const restore = () => {
    field.value = local.read(`setting.${name}`) ?? "";
    if (name in NUMBERS) check(name);
  };
  if (name in NUMBERS) {
    field.after(element("small", { id: `${name}-problem`, className: "problem" }));
    field.setAttribute("aria-describedby", `${name}-problem`);
    field.addEventListener("input", () => check(name));
  }
  field.addEventListener("input", () => local.write(`setting.${name}`, field.value || undefined));
  local.watch(`setting.${name}`, restore);
  restore();
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  showSettings(false);
  byId("toggle-settings").focus();
});
byId("toggle-settings").addEventListener("click", () => showSettings(form.hidden));
