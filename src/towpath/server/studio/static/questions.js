// Keeps a question's card on the page for someone who has begun to answer it, and tells them what
// has become of it.
//
// A page lists only open questions, and only so many. A card that the user has typed in or sent is
// held: it stays when the page drops it, and asks the server for its outcome. The data-state of that
// outcome decides whether the card is open. A closed one goes when it is dismissed, or at once if
// the answer that counts is the user's own.

import { dropDrafts } from "./controls.js";
import { all, around } from "./dom.js";
import { isChanged, showRefusal } from "./fields.js";
import { request } from "./http.js";
import { onChange, refresh, update } from "./live.js";
import { morph } from "./morph.js";
import { toast } from "./notices.js";

const CARD = "[data-question]";
const AGAIN_MS = 1000;

/**
 * The held cards. `sentAt` is the server's time when it took the user's answer, if it has.
 * @type {Map<HTMLElement, {sentAt?: number, timer?: number, asking?: AbortController}>}
 */
const held = new Map();

/** @param {HTMLElement} card */
function hold(card) {
  const own = held.get(card) ?? {};
  held.set(card, own);
  return own;
}

/** @param {HTMLElement} card */
function outcomeOf(card) {
  return all(card, ":scope > .outcome > [data-state]")[0];
}

/**
 * Fetch and show a held card's outcome, and do so again for as long as that is unsure.
 * @param {HTMLElement} card
 */
async function ask(card) {
  const own = held.get(card);
  if (!own) return;
  clearTimeout(own.timer);
  own.asking?.abort();
  own.asking = new AbortController();
  const { signal } = own.asking;
  const reply = await request(card.dataset.question ?? "", { signal }).catch(() => null);
  if (signal.aborted) return;
  own.asking = undefined;
  const part = new DOMParser().parseFromString(reply?.text ?? "", "text/html");
  const [fresh] = all(part, "body > [data-state]");
  if (fresh) update(() => show(card, fresh));
  if (!fresh || fresh.dataset.state === "checking") own.timer = setTimeout(ask, AGAIN_MS, card);
}

/**
 * @param {HTMLElement} card
 * @param {HTMLElement} fresh
 */
function show(card, fresh) {
  const own = held.get(card);
  const { state, refusedAt } = fresh.dataset;
  // After a refusal, the answer that counts may be someone else's.
  if (own && (state === "open" || Date.parse(refusedAt ?? "") >= (own.sentAt ?? 0))) {
    own.sentAt = undefined;
  }
  if (state === "answered" && own?.sentAt) {
    toast("Answered");
    dismiss(card);
  } else morph(outcomeOf(card), fresh);
}

/** @param {HTMLElement} card */
function dismiss(card) {
  held.delete(card);
  dropDrafts(card);
  card.remove();
}

/**
 * Lock or unlock a card's controls as its outcome says. What was typed can still be copied.
 * @param {HTMLElement} card
 */
function arrange(card) {
  const isClosed = outcomeOf(card).dataset.state !== "open";
  for (const form of /** @type {HTMLFormElement[]} */ (all(card, "form"))) {
    if (isClosed) showRefusal(form, null);
    for (const it of all(form, "input, select, textarea, button")) {
      const isTyped = it.matches("textarea, input:not([type=radio], [type=checkbox])");
      it.toggleAttribute(isTyped ? "readonly" : "disabled", isClosed);
    }
  }
}

onChange(() => {
  for (const card of held.keys()) {
    if (card.isConnected) arrange(card);
    else held.delete(card);
  }
});

addEventListener("towpath:remove", (event) => {
  const leaving = /** @type {HTMLElement} */ (event.target);
  for (const card of leaving.matches(CARD) ? [leaving] : all(leaving, CARD)) {
    if (!held.has(card) && !isChanged(card)) continue;
    if (card === leaving) event.preventDefault();
    else leaving.before(card);
    const isSettled = /answered|expired/.test(outcomeOf(card).dataset.state ?? "");
    if (!hold(card).asking && !isSettled) ask(card);
  }
});

// A card is held from the moment that it is aimed at, so that no poll takes it from a click.
for (const type of ["focusin", "input", "submit"]) {
  addEventListener(type, ({ target }) => {
    const card = around(around(target, "form"), CARD);
    if (card) hold(card);
  });
}

addEventListener("towpath:done", (event) => {
  const card = around(event.target, CARD);
  if (!card) return;
  event.preventDefault(); // Its task may yet refuse it, so it is too early to say "Answered".
  hold(card).sentAt = Date.parse(/** @type {CustomEvent} */ (event).detail.updated_at);
  ask(card).then(() => refresh());
});

addEventListener("towpath:refused", (event) => {
  const card = around(event.target, CARD);
  if (card && /** @type {CustomEvent} */ (event).detail.status === 409) ask(card);
});

addEventListener("click", ({ target }) => {
  const card = around(around(target, "[data-dismisses]"), CARD);
  if (card) update(() => dismiss(card));
});
