// Copies text, and says so on the button that asked.
import { element } from "./dom.js";
import { announce, toast } from "./notices.js";

export async function copy(text, button) {
  try {
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else copyBySelection(text, button);
  } catch {
    return toast("The browser did not allow copying. Select the text and copy it yourself.");
  }
  button.classList.add("copied");
  announce("Copied.");
  setTimeout(() => {
    button.classList.remove("copied");
    announce("");
  }, 1500);
}

// A page that comes from another machine without TLS, as it does on a phone, has no navigator.clipboard.
function copyBySelection(text, button) {
  const box = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  button.focus();
  if (!isCopied) throw new Error("The browser refused.");
}
