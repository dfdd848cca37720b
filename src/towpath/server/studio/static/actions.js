// Sends a form with data-post to the API, once.
//
// When the API has done it, the form is sent the event "towpath:done", with the reply as its
// `detail`. Unless that is cancelled, data-done is shown and the page is refreshed, or with
// data-then="open" the new run is opened. A refusal is sent as "towpath:refused", with the
// `Problem`. Both events bubble.

import { bodyOf, showRefusal } from "./fields.js";
import { Problem, post } from "./http.js";
import { refresh, update } from "./live.js";
import { toast } from "./notices.js";

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button The one that was pressed.
 */
export async function submit(form, button) {
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  try {
    const reply = await post(form.dataset.post ?? "", bodyOf(form, button), newId());
    update(() => showRefusal(form, null));
    if (!tell(form, "towpath:done", reply)) return;
    if (form.dataset.then === "open") {
      return location.assign(`${document.body.dataset.runs}/${encodeURIComponent(reply.id)}`);
    }
    form.closest("dialog")?.close();
    toast(form.dataset.done ?? "");
    await refresh();
  } catch (problem) {
    if (!(problem instanceof Problem)) throw problem;
    update(() => showRefusal(form, problem));
    tell(form, "towpath:refused", problem);
  } finally {
    form.ariaBusy = "false";
  }
}

/**
 * Send a form an event, and return whether no listener has cancelled it.
 * @param {HTMLFormElement} form
 * @param {string} type
 * @param {unknown} detail
 */
function tell(form, type, detail) {
  return form.dispatchEvent(new CustomEvent(type, { detail, bubbles: true, cancelable: true }));
}

// crypto.randomUUID exists only on HTTPS and on localhost.
function newId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
