// What Studio tells the user apart from a page's content.

import { byId } from "./dom.js";

const TOAST_SECONDS = 4;
let toastTimer = 0;

/**
 * Say for a moment that something has been done.
 * @param {string} text
 */
export function toast(text) {
  const box = byId("toast");
  box.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => box.replaceChildren(), TOAST_SECONDS * 1000);
}
