// Keeps the keyboard's place when the element that has the focus is moved or removed.

import { all } from "./dom.js";
import { hold } from "./steady.js";

/**
 * Make a change to the page. If that loses the focus, give it to what is nearest to where it was.
 * @param {() => void} change
 */
export function keepingFocus(change) {
  const focused = /** @type {HTMLElement | null} */ (document.activeElement);
  const path = [];
  for (let it = focused; it?.parentElement && it !== document.body; it = it.parentElement) {
    path.push({ parent: it.parentElement, at: childrenOf(it.parentElement).indexOf(it) });
  }
  change();
  if (!focused || document.activeElement !== document.body) return;
  if (focused === document.body || takesFocus(focused)) return;
  for (const { parent, at } of path.filter(({ parent }) => parent.isConnected)) {
    const children = childrenOf(parent);
    // The one button of a form, such as Resume in the place of Pause, stands for that form.
    const [button] = children[at]?.matches("form.inline") ? all(children[at], "button") : [];
    const heir = [button, children[at], children.at(-1), parent].find((it) => it && takesFocus(it));
    if (heir?.matches("a, button")) hold(heir, "keys");
    if (heir) return;
  }
}

/** @param {Element} parent */
function childrenOf(parent) {
  return all(parent, ":scope > :not(.gap)");
}

/** @param {HTMLElement} element */
function takesFocus(element) {
  if (element.tabIndex < 0) element.tabIndex = -1; // It can then have the focus, but Tab skips it.
  element.focus({ preventScroll: true });
  return document.activeElement === element;
}
