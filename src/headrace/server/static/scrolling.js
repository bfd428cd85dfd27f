// Keeps the end of the conversation in view, unless the reader has scrolled away from it.
import { byId } from "./dom.js";

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;

function update() {
  if (isAtEnd()) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = isFollowing;
}

export function followEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  update();
}

const observer = new ResizeObserver(() => (isFollowing ? followEnd() : update()));
observer.observe(scroller);
observer.observe(byId("log"));
scroller.addEventListener("scroll", update);
// What the reader opens stays where it is.
scroller.addEventListener("click", (event) => {
  if (event.target.closest("summary, .edit")) isFollowing = false;
});
byId("to-end").addEventListener("click", () => {
  followEnd();
  scroller.focus();
});
