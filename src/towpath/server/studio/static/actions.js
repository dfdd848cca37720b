// Sends a form to the API. The body is put together as text, since a JavaScript number would turn
// 1.0 into 1 and round a long id.

import { refresh, toast } from "./live.js";

export async function submit(form, button) {
  if (form.ariaBusy === "true") return;
  const refusal = form.querySelector(".refusal");
  form.ariaBusy = "true";
  refusal.textContent = "";
  try {
    const options = { method: "POST", headers: { "content-type": "application/json" } };
    const response = await fetch(form.dataset.post, { ...options, body: bodyOf(form, button) });
    const reply = await response.json();
    if (!response.ok) throw new Error(reply.detail);
    if (form.dataset.then === "open") {
      return location.assign(`${document.body.dataset.runs}/${encodeURIComponent(reply.id)}`);
    }
    form.closest("dialog")?.close();
    toast(form.dataset.done);
    await refresh();
  } catch (error) {
    refusal.textContent = error instanceof TypeError ? "The server does not answer." : error.message;
  } finally {
    form.ariaBusy = "false";
  }
}

function bodyOf(form, button) {
  const body = new Map();
  for (const control of form.querySelectorAll("[data-path]")) {
    if (!isGiven(control, button)) continue;
    const path = JSON.parse(control.dataset.path);
    let holder = body;
    for (const key of path.slice(0, -1)) {
      if (!(holder.get(key) instanceof Map)) holder.set(key, new Map());
      holder = holder.get(key);
    }
    holder.set(path.at(-1), jsonOf(control));
  }
  return written(body);
}

function isGiven(control, button) {
  if (control.tagName === "BUTTON") return control === button;
  if (control.type === "radio" || control.type === "checkbox") return control.checked;
  return "edit" in control.dataset ? control.value !== control.defaultValue : control.value !== "";
}

function jsonOf({ value, dataset: { kind }, labels }) {
  if (kind === "text" || kind === "line") return JSON.stringify(value);
  if (kind === "loose" && /^(true|false)$/i.test(value)) return value.toLowerCase();
  if (kind === "loose" && value === "None") return "null";
  try {
    JSON.parse(value);
    return value;
  } catch (error) {
    if (kind === "integer" || kind === "number") return JSON.stringify(Number(value));
    if (kind === "loose" && !/^\s*[[{]\s*["[{]/.test(value)) return JSON.stringify(value);
    throw new Error(`${labels[0].firstChild.textContent.trim()} is not JSON: ${error.message}`);
  }
}

function written(value) {
  if (!(value instanceof Map)) return value;
  return `{${[...value].map(([key, item]) => `${JSON.stringify(key)}:${written(item)}`)}}`;
}
