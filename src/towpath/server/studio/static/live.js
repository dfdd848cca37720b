// Keeps a page current, by fetching it again and morphing it.

import { all, byId } from "./dom.js";
import { problemOf, request } from "./http.js";
import { morph } from "./morph.js";
import { toast } from "./notices.js";
import { showTimes } from "./times.js";

/** @type {(() => void)[]} */
const listeners = [];
let newest = 0;

/**
 * Have a function called after each change to the page.
 * @param {() => void} listener
 */
export function onChange(listener) {
  listeners.push(listener);
}

/**
 * Change the page. Every script that adds, removes or resizes content does it through this.
 * @param {() => void} change
 */
export function update(change) {
  change();
  showTimes(document);
  for (const listener of listeners) listener();
}

/** Show what the page's address gives now. */
export async function refresh(mark = "") {
  const own = ++newest;
  const { status, text } = await request(location.href, { headers: { "towpath-mark": mark } });
  if (own !== newest) return;
  if (status === 401) return location.reload();
  if (status >= 500) throw problemOf(status);
  update(() => {
    if (status === 204) return;
    const page = new DOMParser().parseFromString(text, "text/html");
    showTimes(page);
    Object.assign(document.body.dataset, page.body.dataset);
    for (const id of ["sections", "main"]) morph(byId(id), byId(id, page));
  });
  loadParts();
}

/**
 * Show another address of the same page.
 * @param {string} address
 */
export function go(address) {
  history.replaceState(null, "", address);
  return refresh();
}

export function start() {
  update(loadParts);
  poll(0);
}

/** @param {number} lastTook */
function poll(lastTook) {
  const every = Number(document.body.dataset.every);
  if (!every) return;
  const again = async () => {
    const began = performance.now();
    if (!document.hidden)
      await refresh(document.body.dataset.mark).catch((it) => toast(it.message));
    poll(performance.now() - began);
  };
  setTimeout(again, Math.max(every, 3 * lastTook)); // A slow page is asked for less often.
}

function loadParts() {
  for (const part of all(document, "[data-load]")) load(part);
}

/** @param {HTMLElement} part */
async function load(part) {
  const address = part.dataset.load ?? "";
  delete part.dataset.load;
  const reply = await request(address).catch(() => null);
  update(() => {
    if (reply?.status === 200) part.innerHTML = reply.text;
    else part.textContent = "This could not be loaded. Reload the page to try again.";
  });
}
