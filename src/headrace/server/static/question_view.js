// A message of the user, and the editor that makes a new version of it.
import { copy } from "./clipboard.js";
import { fitToText, fromTemplate, submitOnEnter } from "./dom.js";
import * as drafts from "./drafts.js";
import { showThumbnails } from "./images.js";
import { toast } from "./notices.js";

export class QuestionView {
  node = fromTemplate("question");
  #conversation;
  #message;
  #draftName;
  #keptImages = null; // while it is being edited
  #part = (selector) => this.node.querySelector(selector);
  #box = this.#part("textarea");

  constructor(conversation, message, actions) {
    [this.#conversation, this.#message] = [conversation, message];
    this.#draftName = `${conversation.id}.${message.id}`;
    this.#part(".text").textContent = message.content;
    this.#part(".copy").onclick = (event) => copy(message.content, event.currentTarget);
    this.#part(".edit").onclick = () => this.edit();
    this.#part(".cancel").onclick = () => this.#cancel();
    this.#part("form").onsubmit = (event) => {
      event.preventDefault();
      if (!this.#box.value.trim() && !this.#keptImages.length) return toast("The message is empty. Write something, or cancel.");
      const saving = actions.ask(this.#box.value, this.#keptImages, message.parent);
      if (saving) drafts.clearAfter(this.#draftName, saving);
    };
    this.#box.oninput = () => {
      drafts.set(this.#draftName, this.#box.value);
      fitToText(this.#box);
    };
    this.#box.onkeydown = (event) => void (event.key === "Escape" && !event.isComposing && this.#cancel());
    submitOnEnter(this.#box);
    if (drafts.peek(this.#draftName)) this.#openEditor();
  }

  draw() {
    const isEditing = Boolean(this.#keptImages);
    const remove = (image) => {
      this.#keptImages = this.#keptImages.filter(({ id }) => id !== image.id);
      this.draw();
      this.#box.focus();
    };
    const images = this.#keptImages ?? this.#message.images;
    showThumbnails(this.#part(".images"), images, this.#conversation.imageUrls, isEditing && remove);
    this.#part("form").hidden = !isEditing;
    this.#part("footer").hidden = isEditing;
    this.#part(".text").hidden = isEditing || !this.#message.content.trim();
  }

  edit() {
    if (!this.node.isConnected) return;
    if (!this.#keptImages) this.#openEditor();
    this.draw();
    this.#box.focus();
  }

  #openEditor() {
    this.#keptImages = this.#message.images;
    this.#box.value = drafts.open(this.#draftName) || this.#message.content;
    requestAnimationFrame(() => fitToText(this.#box));
  }

  #cancel() {
    const typed = this.#box.value;
    drafts.set(this.#draftName, "");
    this.#keptImages = null;
    this.draw();
    this.#part(".edit").focus();
    if (typed === this.#message.content) return;
    toast("Your edit was discarded.", () => {
      drafts.set(this.#draftName, typed);
      this.edit();
    });
  }
}
