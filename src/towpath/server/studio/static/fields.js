// Turns a form's controls into the body of a request, and shows why one was refused. The body is
// put together as text, since a JavaScript number would turn 1.0 into 1 and round a long id.

import { all } from "./dom.js";
import { Problem } from "./http.js";

/** @typedef {Map<string, string | Tree>} Tree An object whose values are already JSON. */

/**
 * Return the JSON that a form stands for. Throw a `Problem` if a field cannot be read.
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button The one that was pressed.
 */
export function bodyOf(form, button) {
  /** @type {Tree} */
  const body = new Map();
  for (const control of /** @type {HTMLInputElement[]} */ (all(form, "[data-path]"))) {
    if (!isGiven(control, button)) continue;
    const path = JSON.parse(control.dataset.path ?? "");
    let holder = body;
    for (const key of path.slice(0, -1)) {
      if (!(holder.get(key) instanceof Map)) holder.set(key, new Map());
      holder = /** @type {Tree} */ (holder.get(key));
    }
    holder.set(path.at(-1), jsonOf(control));
  }
  return written(body);
}

/**
 * Show in a form why it was refused, or with null take that away.
 * @param {HTMLFormElement} form
 * @param {Problem | null} problem
 */
export function showRefusal(form, problem) {
  for (const place of all(form, ".refusal")) place.textContent = problem?.message ?? "";
}

/**
 * @param {HTMLInputElement} control
 * @param {HTMLElement | null} button
 */
function isGiven(control, button) {
  if (control.tagName === "BUTTON") return control === button;
  if (control.type === "radio" || control.type === "checkbox") return control.checked;
  return "edit" in control.dataset ? control.value !== control.defaultValue : control.value !== "";
}

/** @param {HTMLInputElement} control */
function jsonOf({ value, dataset: { kind }, labels }) {
  if (kind === "text" || kind === "line") return JSON.stringify(value);
  if (kind === "loose" && /^(true|false)$/i.test(value)) return value.toLowerCase();
  if (kind === "loose" && value === "None") return "null";
  try {
    JSON.parse(value);
    return value;
  } catch {
    if (kind === "integer" || kind === "number") return JSON.stringify(Number(value));
    if (kind === "loose" && !/^\s*[[{]\s*["[{]/.test(value)) return JSON.stringify(value);
    const name = labels?.[0].firstChild?.textContent?.trim();
    throw new Problem(`${name} is not JSON. Check its quotes, commas and brackets.`);
  }
}

/**
 * @param {string | Tree} value
 * @returns {string}
 */
function written(value) {
  if (!(value instanceof Map)) return value;
  return `{${[...value].map(([key, item]) => `${JSON.stringify(key)}:${written(item)}`)}}`;
}
