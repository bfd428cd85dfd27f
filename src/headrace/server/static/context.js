// Decides which turns of a conversation the model gets, and writes them as a request's messages.
// A turn is {question, reply}. The last one's reply is the answer that is being written.
import { can } from "./models.js";
import { systemMessage } from "./settings.js";

const CHARACTERS_PER_IMAGE = 2000; // roughly what an image takes of the context
const MAX_SPARE_TOKENS = 1024;

export function turnsOf(path) {
  return path.flatMap((question, index) => (index % 2 ? [] : [{ question, reply: path[index + 1] }]));
}

function sizeOf({ question, reply }) {
  if (reply.state === "oversized") return 0;
  return question.content.length + reply.content.length + CHARACTERS_PER_IMAGE * question.images.length;
}

// Each new beginning makes the server read the whole conversation again, so a third of the history goes at once.
export function leaveOutMore(turns, numLeftOut) {
  const sizes = turns.slice(numLeftOut, -1).map(sizeOf);
  let toDrop = sizes.reduce((sum, size) => sum + size, 0) / 3;
  for (const size of sizes) {
    numLeftOut += 1;
    if ((toDrop -= size) <= 0) break;
  }
  return numLeftOut;
}

// Begins where the last answer did, or later if that left little room. `redone` is an answer to the same question.
export function numToLeaveOut(turns, model, redone) {
  const last = [...turns.slice(0, -1).map((turn) => turn.reply), redone].findLast((reply) => reply?.numContextTokens);
  const context = model?.max_model_len;
  if (!last || last.model !== model?.id || context > (last.contextLength ?? Infinity)) return 0;
  const isTight = last.state === "full" || context - last.numContextTokens < Math.min(context / 8, MAX_SPARE_TOKENS);
  return isTight ? leaveOutMore(turns, last.numLeftOut) : last.numLeftOut;
}

// Many templates insist that roles alternate, so a question that got no answer is joined to the next one.
export function messagesFor(turns, imageUrls, model) {
  const messages = systemMessage() ? [{ role: "system", content: systemMessage() }] : [];
  let unanswered = [];
  for (const turn of turns.filter((turn) => turn.reply.state !== "oversized")) {
    unanswered.push(turn);
    if (!turn.reply.content && turn !== turns.at(-1)) continue;
    messages.push({ role: "user", content: contentOf(unanswered, can(model, "vision") ? imageUrls : new Map()) });
    if (turn.reply.content) messages.push({ role: "assistant", content: turn.reply.content });
    unanswered = [];
  }
  return messages;
}

// The images of a question that the server refused are left out, or every later question would be refused for them too.
function contentOf(turns, imageUrls) {
  const imagesOf = (some) => some.flatMap((turn) => turn.question.images);
  const accepted = turns.filter(({ reply }) => reply.content || !reply.isRefused);
  const urls = imagesOf(accepted).map((image) => imageUrls.get(image.id)).filter(Boolean);
  const remark = urls.length < imagesOf(turns).length ? "[An image was left out.]" : "";
  const text = [remark, ...turns.map((turn) => turn.question.content)].filter(Boolean).join("\n\n");
  if (!urls.length) return text;
  return [...urls.map((url) => ({ type: "image_url", image_url: { url } })), ...(text ? [{ type: "text", text }] : [])];
}
