// What a field's own buttons and boxes do, and the keeping of what is typed.
//
// A form with data-draft keeps its changed fields in the tab's session storage. They come back in
// any form with the same name: after a reload, on Back, and at another point in time travel.

import { all, around } from "./dom.js";
import { isChanged, mark } from "./fields.js";
import { onChange, update } from "./live.js";

/** @typedef {{kinds: string, rows: number[], values: (string | boolean)[]}} Draft Of one field. */

const OUTERMOST = "[data-field]:not([data-field] *)";

/**
 * Each outermost field as the server sent it.
 * @type {WeakMap<Element, Node>}
 */
const originals = new WeakMap();

/**
 * Forget what was typed in the forms within an element.
 * @param {Element} element
 */
export function dropDrafts(element) {
  for (const form of [element, ...all(element, "form")]) {
    if (form instanceof HTMLFormElement && form.dataset.draft) store(form, null);
  }
}

/**
 * @param {HTMLElement} form
 * @returns {Record<string, Draft>}
 */
function stored(form) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(form)) ?? "{}");
  } catch {
    return {};
  }
}

/**
 * @param {HTMLElement} form
 * @param {Record<string, Draft> | null} drafts
 */
function store(form, drafts) {
  try {
    if (drafts) sessionStorage.setItem(keyOf(form), JSON.stringify(drafts));
    else sessionStorage.removeItem(keyOf(form));
  } catch {
    // The storage is full or forbidden. The page itself still has what was typed.
  }
}

/** @param {HTMLElement} form */
function keyOf(form) {
  return `towpath ${form.dataset.post} ${form.dataset.draft}`;
}

/** @param {Element} field */
function controlsOf(field) {
  return /** @type {HTMLInputElement[]} */ (
    all(field, "input:not([type=hidden]), select, textarea")
  );
}

/**
 * Return what tells whether a draft was made in a field with the same controls.
 * @param {Element} field
 */
function kindsOf(field) {
  return all(field, "[data-path]:not([type=hidden])")
    .map(({ dataset }) => dataset.instead ?? dataset.kind)
    .join();
}

/** @param {HTMLInputElement} control */
function isBox({ type }) {
  return type === "radio" || type === "checkbox";
}

/**
 * Take note of a change to a field.
 * @param {Element} inside Any element in the field.
 */
function changed(inside) {
  const field = around(inside, OUTERMOST);
  const form = around(field, "form[data-draft]");
  if (field) arrange(field);
  if (!field || !form) return;
  const drafts = stored(form);
  const name = field.dataset.field ?? "";
  drafts[name] = {
    kinds: kindsOf(field),
    rows: all(field, ".rows").map((it) => it.children.length),
    values: controlsOf(field).map((it) => (isBox(it) ? it.checked : it.value)),
  };
  if (!isChanged(field)) delete drafts[name];
  store(form, drafts);
}

/**
 * Show of each field either its control, its JSON or, if it is None, neither.
 * @param {HTMLElement} field
 */
function arrange(field) {
  field.toggleAttribute("data-changed", isChanged(field));
  for (const way of /** @type {HTMLFieldSetElement[]} */ (all(field, "[data-way]"))) {
    const boxes = all(way.parentElement ?? way, ":scope > .field-head [data-instead]:checked");
    way.disabled = way.dataset.way !== (boxes.at(-1)?.dataset.instead ?? "control");
  }
}

/**
 * @param {HTMLElement} field
 * @param {Draft} draft
 */
function restore(field, { rows, values }) {
  for (const [at, list] of all(field, ".rows").entries()) {
    while (list.children.length < rows[at]) addRow(list);
    while (list.children.length > rows[at]) removeRow(list.children[rows[at]]);
  }
  for (const [at, control] of controlsOf(field).entries()) {
    const text = String(values[at] ?? "");
    // A time zone that was offered at another point may not be at this one.
    if (
      control instanceof HTMLSelectElement &&
      ![...control.options].some((it) => it.value === text)
    ) {
      control.add(new Option(text, text));
    }
    if (isBox(control)) control.checked = values[at] === true;
    else control.value = text;
  }
  arrange(field);
}

/** @param {HTMLElement} list */
function addRow(list) {
  const { content } = /** @type {HTMLTemplateElement} */ (list.nextElementSibling);
  list.append(content.children[0].cloneNode(true));
  list.dataset.resized = "";
}

/** @param {Element} row */
function removeRow(row) {
  row.parentElement?.toggleAttribute("data-resized", true);
  row.remove();
}

/** @param {HTMLElement} button */
function pressed(button) {
  const way = around(button, "[data-way]");
  if (way && "addsRow" in button.dataset) {
    const [list] = all(way, ".rows");
    addRow(list);
    all(list, "[data-item]").at(-1)?.focus();
  } else if (way) {
    all(way, "[data-adds-row]")[0].focus();
    removeRow(around(button, ".row") ?? button);
  }
  if (way) return changed(way);
  const form = around(button, "form") ?? button;
  dropDrafts(form);
  for (const field of all(form, OUTERMOST)) field.replaceWith(originals.get(field) ?? field);
}

onChange(() => {
  for (const field of all(document, `form[data-draft] ${OUTERMOST}`)) {
    if (originals.has(field)) continue;
    originals.set(field, field.cloneNode(true));
    const draft = stored(around(field, "form") ?? field)[field.dataset.field ?? ""];
    if (draft?.kinds === kindsOf(field)) restore(field, draft);
  }
});

addEventListener("input", ({ target }) => {
  const field = around(target, "[data-field]");
  if (!field) return;
  mark(field, "");
  changed(field);
});

addEventListener("click", ({ target }) => {
  const button = around(target, "[data-adds-row], [data-removes-row], [data-discards]");
  if (button) update(() => pressed(button));
});

// A fork's edits are kept, since whoever goes Back to them usually wants to try a variation.
addEventListener("towpath:done", ({ target }) => {
  if (target instanceof HTMLFormElement && target.id === "start") dropDrafts(target);
});
