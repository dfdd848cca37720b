// A thread's page: the box for the next message, and the editing of earlier ones.

import { forgetRequest } from "./actions.js";
import { dropDrafts } from "./controls.js";
import { all, around, byId } from "./dom.js";
import { go, onChange, refresh, update } from "./live.js";
import { showReplies } from "./replies.js";

/** The text that is on its way, which stays in the box until the server has it. */
let sent = "";
/** Whether Enter was pressed again meanwhile. */
let hasMore = false;

/** @param {Element} form */
function boxOf(form) {
  return /** @type {HTMLTextAreaElement} */ (form.querySelector("textarea"));
}

/**
 * @param {HTMLElement} form
 * @param {boolean} isOpen
 */
function showEditor(form, isOpen) {
  update(() => form.classList.toggle("open", isOpen));
  const box = boxOf(form);
  if (isOpen) box.setSelectionRange(box.value.length, box.value.length);
  (isOpen ? box : all(form.parentElement ?? form, ".edit")[0])?.focus();
}

/**
 * Take the message out of the box, and leave whatever has been typed after it.
 * @param {HTMLFormElement} form
 */
function clearComposer(form) {
  const box = boxOf(form);
  update(() => {
    if (box.value.startsWith(sent)) box.value = box.value.slice(sent.length).trimStart();
  });
  dropDrafts(form);
  if (box.value) box.dispatchEvent(new Event("input", { bubbles: true })); // This keeps the rest.
  if (hasMore) setTimeout(() => form.requestSubmit());
  hasMore = false;
}

addEventListener("keydown", (event) => {
  const { form, tagName } = /** @type {HTMLTextAreaElement} */ (event.target);
  if (tagName !== "TEXTAREA" || !form?.matches(".composer, .editor")) return;
  // An input method ends a word with Enter. Safari tells that only by the key's code.
  if (event.isComposing || event.keyCode === 229) return;
  if (event.key === "Escape" && form.matches(".editor")) form.reset();
  if (event.key !== "Enter" || event.shiftKey) return;
  event.preventDefault();
  form.requestSubmit();
});

document.addEventListener("submit", (event) => {
  const form = around(event.target, ".composer, .editor");
  if (!form) return;
  const { value } = boxOf(form);
  if (!value.trim()) event.preventDefault();
  else if (form.ariaBusy === "true") hasMore = form.matches(".composer") && value !== sent;
  else if (form.matches(".composer")) [sent, hasMore] = [value, false];
});

addEventListener("towpath:done", async (event) => {
  const form = /** @type {HTMLFormElement | null} */ (around(event.target, ".composer, .editor"));
  if (!form) return;
  event.preventDefault();
  if (form.matches(".composer")) clearComposer(form);
  else form.reset();
  const goesOn = form.id === "composer"; // Otherwise the message has begun a new branch.
  await (goesOn ? refresh() : go(location.pathname));
  byId("scroller").scrollTop = 0; // That is its end, since it is laid out from the bottom up.
  if (!around(document.activeElement, "textarea")) all(document, ".composer textarea")[0]?.focus();
});

// Whoever takes a message out of the box is done with it, even if its reply was lost. The same
// words later on are a new message, which the API must not take for a repeat.
addEventListener("input", ({ target }) => {
  const form = /** @type {HTMLFormElement | null} */ (around(target, ".composer"));
  if (form && !boxOf(form).value.startsWith(sent)) forgetRequest(form);
});

addEventListener("click", (event) => {
  const message = around(event.target, ".edit")?.closest(".message");
  for (const form of message ? all(message, ".editor") : []) showEditor(form, true);
});

addEventListener("reset", (event) => {
  const form = around(event.target, ".editor");
  if (form) showEditor(form, false);
});

// A message that is being edited stays, even if the conversation has moved past it.
addEventListener("towpath:remove", (event) => {
  if (around(event.target, ".message:has(.editor.open)")) event.preventDefault();
});

document.addEventListener("visibilitychange", () => update(showReplies));
onChange(showReplies);
showReplies();
// With `autofocus`, Enter could be pressed before this script is there to send the message.
all(document, ".composer textarea")[0]?.focus();
