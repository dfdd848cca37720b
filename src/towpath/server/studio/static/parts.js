// The parts of a page that are fetched apart, because they may be slow to make. Each has its
// address in data-load, and is fetched again only when that changes.

import { all } from "./dom.js";
import { problemOf, request } from "./http.js";

const TIMEOUT_SECONDS = 60;

/**
 * Fill in the parts of a fresh page before it is shown, so that none of them reads "Loading…".
 * @param {Document} page
 * @param {AbortSignal} signal
 */
export async function fillParts(page, signal) {
  const filling = all(page, "[data-load]").map(async (part) => {
    if (document.getElementById(part.id)?.dataset.loaded === part.dataset.load) {
      part.dataset.keep = "";
    } else {
      (await fetchPart(part, signal))();
    }
  });
  await Promise.all(filling);
}

/** Return the parts on screen that have not been loaded. */
export function missingParts() {
  return all(document, "[data-load]:not([data-loaded])");
}

/**
 * Fetch a part's content, and return a function that puts it in.
 * @param {HTMLElement} part
 * @param {AbortSignal} signal
 */
export async function fetchPart(part, signal) {
  const address = part.dataset.load ?? "";
  const { status, text } = await request(address, { signal }, TIMEOUT_SECONDS);
  // A fault that lasts must not keep the rest of the page from the user.
  if (![200, 404, 422, 500].includes(status)) throw problemOf(status);
  return () => {
    delete part.dataset.keep;
    if (status === 200) part.dataset.loaded = address;
    part.innerHTML = status === 200 ? text : '<p class="refusal">This could not be loaded.</p>';
  };
}
