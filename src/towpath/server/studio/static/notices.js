// What Studio tells or asks the user apart from a page's content. None of it moves that content.

import { byId } from "./dom.js";
import { steadily } from "./steady.js";

const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
let toastTimer = 0;

/**
 * Say for a moment what has happened.
 * @param {string} text
 */
export function toast(text, seconds = 4) {
  const box = byId("toast");
  box.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => box.replaceChildren(), seconds * 1000);
}

/**
 * Say why the page may be out of date, until `showCurrent` is called.
 * @param {import("./http.js").Problem} problem
 * @param {Date} since When the page was last known to be current.
 */
export function showStale(problem, since) {
  const box = byId("stale");
  const text = `${problem.message} This page is from ${clock.format(since)}, and may be out of date. `;
  if (box.firstChild?.textContent === text) return; // A screen reader would say it again.
  box.replaceChildren(text);
  if (problem.status !== 401) return;
  // Signing in on another tab keeps what has been typed on this one.
  const link = { href: location.href, target: "_blank", textContent: "Sign in" };
  box.append(Object.assign(document.createElement("a"), link));
}

export function showCurrent() {
  byId("stale").replaceChildren();
}

/**
 * Ask a question, and return whether the user agrees.
 * @param {string} question
 * @param {string} agreement The words on the button that agrees.
 * @returns {Promise<boolean>}
 */
export function confirmed(question, agreement) {
  const dialog = /** @type {HTMLDialogElement} */ (byId("confirming"));
  byId("confirming-question").textContent = question;
  byId("confirming-yes").textContent = agreement;
  dialog.returnValue = "";
  steadily(() => dialog.showModal());
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
