// An answer, with how it ended and the ways on from there.
import { copy } from "./clipboard.js";
import { button, count, fromTemplate, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { withoutOwner } from "./models.js";

// What to say under an answer that is not simply complete, or "".
export function describeEnding({ state, error, content }) {
  const endings = {
    unfinished: "This answer is unfinished. Its tab was closed or reloaded, or is still writing it.",
    done: content.trim() ? "" : "The model ended without writing an answer.",
    stopped: content ? "Stopped." : "Stopped before the answer began.",
    limit: "Cut short at the limit on tokens.",
    full: "Cut short, because the model's context is full.",
    oversized: "This message is too long for the model, even by itself. Shorten it or the system message, or choose another model.",
    failed: error,
  };
  return endings[state] ?? "";
}

export class ReplyView {
  node = fromTemplate("reply");
  #conversation;
  #message;
  #actions;
  #drawn = null;
  #numReasoningCharacters = 0;
  #part = (selector) => this.node.querySelector(selector);
  #markdown = new MarkdownView(this.#part(".content"));

  constructor(conversation, message, actions) {
    [this.#conversation, this.#message, this.#actions] = [conversation, message, actions];
    this.#part("footer .copy").onclick = (event) => copy(message.content, event.currentTarget);
    this.#part(".regenerate").onclick = () => actions.redo(message);
  }

  // `numEarlierTurns` is how many came before its question.
  draw({ isLast, numEarlierTurns }) {
    const message = this.#message;
    const phase = this.#conversation.running?.reply === message ? this.#conversation.running.phase : null;
    const state = [message.revision, phase, isLast].join();
    if (state === this.#drawn) return;
    this.#drawn = state;
    this.node.setAttribute("aria-busy", Boolean(phase));
    this.#drawReasoning(phase);
    this.#markdown.show(message.content, !phase && message.state !== "unfinished");
    const isWaiting = phase && !(phase === "writing" && (message.content || message.reasoning));
    const waiting = phase === "loading" ? `Loading ${message.model}. The first answer takes longer.` : "Waiting for the first token";
    setText(this.#part(".waiting"), isWaiting ? waiting : "");
    setText(this.#part(".left-out"), this.#describeLeftOut());
    setText(this.#part(".speed"), this.#describeSpeed());
    this.#part("footer .copy").hidden = Boolean(phase) || !message.content;
    this.#part(".regenerate").hidden = Boolean(phase);
    if (!phase) this.#drawEnding(isLast, numEarlierTurns);
  }

  #drawReasoning(phase) {
    const { reasoning = "", content } = this.#message;
    const unseen = reasoning.slice(this.#numReasoningCharacters);
    if (unseen) this.#part(".reasoning").append(unseen);
    this.#numReasoningCharacters = reasoning.length;
    this.#part("details").hidden = !reasoning.trim();
    setText(this.#part("summary"), phase && !content ? "Reasoning…" : "Reasoning");
  }

  #describeSpeed() {
    const { model, tokensPerSecond } = this.#message;
    const numTokens = (this.#message.numContinuedTokens ?? 0) + (this.#message.numTokens ?? 0);
    if (!numTokens) return "";
    const rate = tokensPerSecond && `${tokensPerSecond.toFixed(1)}\u00a0tokens/s`;
    return [model && withoutOwner(model), count(numTokens, "token"), rate].filter(Boolean).join(" · ");
  }

  #describeLeftOut() {
    const { numLeftOut, numTokens } = this.#message;
    if (!numLeftOut || !numTokens) return "";
    return `The conversation is longer than the model's context, so its first ${2 * numLeftOut} messages were left out.`;
  }

  #drawEnding(isLast, numEarlierTurns) {
    const [message, actions, ending] = [this.#message, this.#actions, this.#part(".ending")];
    const { state, content, numLeftOut } = message;
    const text = describeEnding(message);
    const isError = state === "failed" || state === "oversized";
    const hasRoom = state !== "full" || numLeftOut < numEarlierTurns;
    const isCut = state !== "done" && Boolean(content.trim());
    const ways = [
      state === "oversized" && button("Edit the message", () => actions.editQuestionOf(message)),
      isCut && hasRoom && button("Continue", () => actions.redo(message, { continues: true })),
      (!isCut || isError) && button("Try again", () => actions.redo(message)),
      state === "full" && button("Start a new chat", actions.newChat),
    ];
    ending.hidden = !text;
    ending.classList.toggle("error", isError);
    ending.querySelector("p").role = isLast && text ? (isError ? "alert" : "status") : null;
    setText(ending.querySelector("p"), text);
    ending.querySelector("div").replaceChildren(...(isLast && text ? ways.filter(Boolean) : []));
  }
}
