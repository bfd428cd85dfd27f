// Asks the model, and writes its answer into the conversation.
// An answer's state is "unfinished" until it ends, so one that a closed tab cut short never looks complete. It then is
// "done", "stopped", "limit" (max tokens), "full" (the context), "oversized" (its question alone does not fit) or "failed".
import { chatChunks } from "./api.js";
import { leaveOutMore, messagesFor, numToLeaveOut, turnsOf } from "./context.js";
import * as library from "./library.js";
import * as models from "./models.js";
import { announce } from "./notices.js";
import { findProblem, samplingFields, showSettings } from "./settings.js";

const SAVE_MS = 2000; // between two saves of an answer that is being written
const OVERFLOWS = ["context_length_exceeded", "request_too_large"];

// Why a question with these images cannot be asked now, or "".
export function findObstacle(conversation, images) {
  if (conversation.running) return "An answer is still being written. Wait for it, or stop it.";
  if (images.length && !models.can(models.chosen(), "vision")) {
    return `${models.chosen().id} does not take images. Choose another model, or remove them.`;
  }
  return findProblem();
}

// `redone` is an earlier answer to the question. With `continues`, the new one takes over its text and goes on.
// The result resolves when the question has been saved, and `onProgress` is called for each piece of the answer.
export function answer(conversation, question, onProgress, { redone, continues = false } = {}) {
  const reply = conversation.add({
    role: "assistant",
    parent: question.id,
    state: "unfinished",
    content: continues ? redone.content : "",
    reasoning: continues ? redone.reasoning : "",
    numContinuedTokens: continues ? (redone.numContinuedTokens ?? 0) + (redone.numTokens ?? 0) : 0,
    replaces: redone && (continues || !(redone.content || redone.reasoning)) ? redone.id : undefined,
  });
  conversation.running = { reply, controller: new AbortController(), phase: "waiting" };
  announce("Waiting for the answer.");
  run(conversation, redone, onProgress);
  return library.save(conversation);
}

async function run(conversation, redone, onProgress) {
  const { reply, controller } = conversation.running;
  const saving = setInterval(() => library.save(conversation), SAVE_MS);
  const saveIfHidden = () => document.hidden && library.save(conversation);
  document.addEventListener("visibilitychange", saveIfHidden);
  let ending;
  try {
    ending = await writeWhatFits(conversation, redone, onProgress);
  } catch (error) {
    ending = controller.signal.aborted ? { state: "stopped" } : { state: "failed", error: error.message };
    if (error.status === 400) ending.isRefused = true;
    if (error.code === "invalid_api_key") showSettings(true, "key");
  }
  clearInterval(saving);
  document.removeEventListener("visibilitychange", saveIfHidden);
  conversation.change(reply, ending);
  conversation.running = null;
  announce(reply.state === "stopped" ? "Stopped." : reply.error ? "" : reply.content);
  library.save(conversation);
}

// Only the server can count tokens, so the oldest turns are left out until it stops refusing.
async function writeWhatFits(conversation, redone, onProgress) {
  const { reply, controller } = conversation.running;
  const sampling = samplingFields();
  const turns = turnsOf(conversation.path());
  if (!models.chosen()) await models.refresh({ signal: controller.signal, isQuiet: true });
  const model = models.chosen();
  conversation.change(reply, { model: model?.id, numLeftOut: numToLeaveOut(turns, model, redone) });
  if (model?.loaded === false) conversation.running.phase = "loading";
  onProgress();
  await library.loadImages(conversation);
  for (;;) {
    const messages = messagesFor(turns.slice(reply.numLeftOut), conversation.imageUrls, model);
    try {
      return await stream(conversation, model, { ...sampling, messages }, onProgress);
    } catch (error) {
      if (!OVERFLOWS.includes(error.code)) throw error;
      if (reply.numLeftOut === turns.length - 1) return { state: reply.content ? "full" : "oversized" };
      conversation.change(reply, { numLeftOut: leaveOutMore(turns, reply.numLeftOut) });
    }
  }
}

async function stream(conversation, model, fields, onProgress) {
  const { reply, controller } = conversation.running;
  const body = { model: model?.id, ...fields, stream: true };
  body.stream_options = { include_usage: true, continuous_usage_stats: true };
  if (reply.content) body.continue_final_message = true;
  let first = null; // when the first piece came, and with how many tokens
  let reason = null;
  for await (const { choices, usage } of chatChunks(body, controller.signal)) {
    if (!choices?.length) continue;
    const [{ delta, finish_reason }] = choices;
    const numTokens = usage?.completion_tokens ?? 0;
    if (!first) models.refresh({ isQuiet: true }); // the server is there, and the model has been loaded
    first ??= { at: performance.now(), numTokens };
    const seconds = (performance.now() - first.at) / 1000;
    reason = finish_reason ?? reason;
    conversation.running.phase = "writing";
    conversation.change(reply, {
      content: reply.content + (delta.content ?? ""),
      reasoning: reply.reasoning + (delta.reasoning ?? ""),
      numTokens,
      tokensPerSecond: seconds > 0 ? (numTokens - first.numTokens) / seconds : 0,
      numContextTokens: usage?.total_tokens,
      contextLength: model?.max_model_len,
    });
    onProgress();
  }
  if (reason !== "length") return { state: "done" };
  if (reply.numTokens >= fields.max_tokens) return { state: "limit" };
  return { state: reply.numContextTokens < reply.contextLength ? "limit" : "full" };
}
