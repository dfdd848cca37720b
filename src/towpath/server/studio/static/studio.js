// The script of every page. It passes the user's clicks and keys to the other modules.

import "./questions.js";
import { submit } from "./actions.js";
import { all, around, byId } from "./dom.js";
import { paint, zoom } from "./graph.js";
import { go, onChange, start, update } from "./live.js";

const TYPING_PAUSE_MS = 200;
let filterTimer = 0;

/**
 * @param {string} name
 * @param {string} value
 */
function remember(name, value) {
  // biome-ignore lint/suspicious/noDocumentCookie: cookieStore exists only on HTTPS.
  document.cookie = `towpath_${name}=${encodeURIComponent(value)}; path=/; max-age=31536000; samesite=lax`;
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const byDefault = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme || byDefault) === "dark" ? "light" : "dark";
  remember("theme", dataset.theme);
}

/** @param {HTMLFormElement} form */
function filter(form) {
  clearTimeout(filterTimer);
  const query = new URLSearchParams();
  for (const [name, value] of new FormData(form)) if (value) query.append(name, String(value));
  go(`?${query}`);
}

/** @param {HTMLAnchorElement} link */
async function stay(link) {
  await go(link.href);
  if (link.matches(".lane")) byId("task").scrollIntoView({ block: "nearest", behavior: "smooth" });
}

addEventListener("click", (event) => {
  const target = around(event.target, "a, button");
  if (!target) return;
  const { dataset } = target;
  if (target.id === "theme") switchTheme();
  if (dataset.zoom) zoom(Number(dataset.zoom) || "fit");
  const dialog = dataset.opens && byId(dataset.opens);
  if (dialog instanceof HTMLDialogElement) update(() => dialog.showModal());
  if ("closes" in dataset) target.closest("dialog")?.close();
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey);
  if (target instanceof HTMLAnchorElement && "stay" in dataset && isPlain) {
    event.preventDefault();
    stay(target);
  }
});

// A form that names its method is left to the browser.
addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  if (event.defaultPrevented || form.hasAttribute("method")) return;
  event.preventDefault();
  if (form.dataset.post) submit(form, event.submitter);
  else filter(form);
});

addEventListener("input", (event) => {
  const { id, value, form } = /** @type {HTMLInputElement} */ (event.target);
  if (id === "own-name") remember("user", value);
  if (form && "filter" in form.dataset) {
    clearTimeout(filterTimer);
    filterTimer = setTimeout(() => filter(form), TYPING_PAUSE_MS);
  }
});

addEventListener("keydown", (event) => {
  if (around(event.target, "input, textarea, select") || event.ctrlKey || event.metaKey) return;
  const [target] = all(document, `[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  target.focus();
  target.click();
});

// Else a run that goes on would move time travel to its newest checkpoint, in the middle of an edit.
const [pinned] = all(document, "[data-pin]");
if (pinned) history.replaceState(null, "", pinned.dataset.pin);

onChange(paint);
start();
document.documentElement.dataset.ready = "";
