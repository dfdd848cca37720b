// Makes a click do what it was aimed at, however the page changes. There are three defences:
//
// - What is under the pointer stays there. The page scrolls by as much as it would have moved, and
//   a card that goes leaves a gap, until the pointer has gone elsewhere.
// - A control that is new, or has moved all the same, is held: for a moment it takes no click.
// - The second half of a double click never sends a form, and never goes to another control.
//
// If only a part of a page scrolls, its content has data-room, and is laid out from the bottom up.
// What lies beside that part, and so is never moved by a gap, has data-pinned.

import { all, around, byId } from "./dom.js";

const HOLD_MS = 600;
const GAP_MS = 1000;
const TOLERANCE_PX = 3;
const CLICKABLE = "a[href], button, summary, label, [type=radio], [type=checkbox]";
const TYPABLE = "input, textarea, select";
const CARD = "article.card";
const STRETCHED = ":is(body, [data-room])[style]";

/** @type {{x: number, y: number} | null} It is null for a finger, which aims from the air. */
let pointer = null;
/** @type {Element | null} */
let lastClicked = null;
let gapTimer = 0;

/**
 * Make a change to the page, with these defences.
 * @param {() => void} change
 */
export function steadily(change) {
  const controls = new Map(all(document, CLICKABLE).map((it) => [it, describe(it)]));
  const anchors = anchorsNow().map((element) => ({ element, box: boxOf(element) }));
  const cards = cardsDownToPointer();
  change();
  leaveGaps(cards);
  const anchor = anchors.find(({ element }) => boxOf(element).height > 0);
  if (anchor) putBack(anchor.element, anchor.box.top);
  const changed = all(document, CLICKABLE).filter((it) => isOther(describe(it), controls.get(it)));
  for (const control of changed) hold(control);
  closeGapsLater();
}

/**
 * Have a control take no click for a moment, and with "keys" no key either. This is an animation,
 * because that starts when the control is first drawn, and no update can take it off.
 * @param {Element} control
 * @param {"pointer" | "keys"} id
 */
export function hold(control, id = "pointer") {
  control.animate({ pointerEvents: ["none", "none"] }, { duration: HOLD_MS, id });
}

/** @param {Element} element */
function boxOf(element) {
  return element.getBoundingClientRect();
}

/** @param {DOMRect} box */
function isInView({ top, bottom, height }) {
  return height > 0 && bottom > 0 && top < innerHeight;
}

/**
 * Return where a control is and what it does. A morph may give one with no id another purpose.
 * @param {HTMLElement} control
 */
function describe(control) {
  const purpose = control.id || control.getAttribute("href") || control.closest("form")?.id;
  return { box: boxOf(control), purpose };
}

/**
 * Return whether a control can be seen, and is not what it was in that place.
 * @param {ReturnType<typeof describe>} now
 * @param {ReturnType<typeof describe> | undefined} before
 */
function isOther({ box, purpose }, before) {
  if (!isInView(box)) return false;
  if (!before || before.purpose !== purpose) return true;
  return Math.hypot(box.x - before.box.x, box.y - before.box.y) > TOLERANCE_PX;
}

/** Return what the user may be aiming at. It is found by place, since a held control is not hit. */
function underPointer() {
  if (!pointer) return [];
  const { x, y } = pointer;
  return all(byId("main"), `${CLICKABLE}, ${TYPABLE}, ${CARD}, .gap`).filter((element) => {
    const { left, right, top, bottom } = boxOf(element);
    return left <= x && x < right && top <= y && y < bottom && !element.closest("dialog");
  });
}

/** Return what should stay in its place, the most important first. The last is a field in use. */
function anchorsNow() {
  const field = around(document.activeElement, `main :is(${TYPABLE}):not(dialog *)`);
  const aimedAt = underPointer().reverse();
  const row = aimedAt[0]?.closest("tr"); // It outlasts a button that is replaced.
  return [...aimedAt, row, field && isInView(boxOf(field)) && field].filter((it) => !!it);
}

/** Return the cards whose going would move what is under the pointer, each with its place. */
function cardsDownToPointer() {
  const lowest = pointer && pointer.x >= boxOf(byId("main")).left ? pointer.y : -Infinity;
  return all(document, CARD)
    .map((card) => {
      const { parentElement: parent, previousElementSibling: previous } = card;
      return { card, parent, previous, box: boxOf(card) };
    })
    .filter(({ box }) => isInView(box) && box.top <= lowest);
}

/** @param {ReturnType<typeof cardsDownToPointer>} cards */
function leaveGaps(cards) {
  /** @type {Map<Element | null, Element>} */
  const gaps = new Map();
  for (const { card, parent, previous, box } of cards) {
    if (card.isConnected) continue;
    const [gap, above] = [newGap(box.height, "gap"), gaps.get(previous) ?? previous];
    gaps.set(card, gap);
    if (above?.isConnected) above.after(gap);
    else parent?.prepend(gap);
  }
}

/**
 * @param {number} height
 * @param {string} className
 */
function newGap(height, className) {
  const gap = Object.assign(document.createElement("div"), { className });
  gap.style.height = `${height}px`;
  return gap;
}

/**
 * Scroll until an element is as high in the window as it was, and make room for that if need be.
 * @param {Element} element
 * @param {number} top
 */
function putBack(element, top) {
  const shift = () => Math.round(boxOf(element).top - top);
  for (let it = element.parentElement; it && shift(); it = it.parentElement) {
    it.scrollTop += shift();
  }
  const room = around(element, "[data-room]");
  if (room && shift() > TOLERANCE_PX) {
    room.style.minHeight = `${boxOf(room).height + shift()}px`;
  } else if (shift() > TOLERANCE_PX) {
    document.body.style.minHeight = `${scrollY + innerHeight + shift()}px`;
    scrollBy(0, shift());
  } else if (shift() < -TOLERANCE_PX) {
    element.closest("main > *")?.before(newGap(-shift(), "gap blank"));
  }
}

/** Close the gaps once the pointer has been on no card, control or gap for a while. */
function closeGapsLater() {
  const isAiming = () => underPointer().some((it) => !it.closest("[data-pinned]"));
  if (!document.querySelector(`.gap, ${STRETCHED}`) || isAiming()) {
    clearTimeout(gapTimer);
    gapTimer = 0;
    return;
  }
  gapTimer ||= setTimeout(() => {
    gapTimer = 0;
    steadily(() => {
      for (const gap of all(document, ".gap")) gap.remove();
      for (const it of all(document, STRETCHED)) it.removeAttribute("style");
    });
  }, GAP_MS);
}

/** @param {Event} event */
function swallow(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

/** @param {PointerEvent} event */
function track({ type, pointerType, clientX: x, clientY: y }) {
  pointer = type === "pointerleave" || pointerType === "touch" ? null : { x, y };
  closeGapsLater();
}

/** @param {MouseEvent} event */
function checkClick(event) {
  const control = around(event.target, "a[href], button");
  const sends = control instanceof HTMLButtonElement && control.form && control.type === "submit";
  if (event.detail <= 1) lastClicked = control;
  else if (control && (sends || control !== lastClicked)) swallow(event);
}

/** @param {KeyboardEvent} event */
function checkKey(event) {
  const control = around(event.target, "a[href], button, input");
  if (!control || (event.key !== "Enter" && event.key !== " ")) return;
  const isHeld = control.getAnimations().some(({ id }) => id === "keys");
  if (isHeld || (event.repeat && event.key === "Enter")) swallow(event);
}

for (const type of /** @type {const} */ (["pointermove", "pointerdown", "pointerleave"])) {
  document.documentElement.addEventListener(type, track);
}
addEventListener("click", checkClick, { capture: true });
addEventListener("keydown", checkKey, { capture: true });
addEventListener("towpath:remove", (event) => {
  if (around(event.target, ".gap")) event.preventDefault();
});
