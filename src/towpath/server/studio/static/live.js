// Keeps a page current: fetches it again, and changes only what differs, so that focus, scrolling
// and half-written answers stay. An element with data-keep is left alone while its id is the same.

const listeners = [];
let newest = 0;

export const onChange = (listener) => listeners.push(listener);

export function toast(text, seconds = 3) {
  const box = document.getElementById("toast");
  box.textContent = text;
  clearTimeout(box.timer);
  box.timer = setTimeout(() => (box.textContent = ""), seconds * 1000);
}

export async function refresh(mark = "") {
  const own = ++newest;
  const response = await fetch(location.href, { headers: { "towpath-mark": mark } });
  const markup = await response.text();
  if (own !== newest) return;
  if (response.status === 401) return location.reload();
  if (response.status >= 500) throw new Error(response.statusText);
  if (response.status !== 204) {
    const page = new DOMParser().parseFromString(markup, "text/html");
    showTimes(page);
    Object.assign(document.body.dataset, page.body.dataset);
    for (const id of ["sections", "main"]) morph(document.getElementById(id), page.getElementById(id));
  }
  settle();
}

export function go(address) {
  history.replaceState(null, "", address);
  return refresh();
}

export function start() {
  settle();
  poll(0);
}

function poll(lastTook) {
  const every = Number(document.body.dataset.every);
  if (!every) return;
  setTimeout(async () => {
    const began = performance.now();
    try {
      if (!document.hidden && getSelection().isCollapsed) await refresh(document.body.dataset.mark);
    } catch {
      toast("The server does not answer. This page may be out of date.", 5);
    }
    poll(performance.now() - began);
  }, Math.max(every, 3 * lastTook)); // A page that is slow to make is asked for less often.
}

function settle() {
  showTimes(document);
  for (const part of document.querySelectorAll("[data-load]")) load(part);
  for (const listener of listeners) listener();
}

async function load(part) {
  const address = part.dataset.load;
  delete part.dataset.load;
  const response = await fetch(address).catch(() => null);
  if (response?.ok) part.innerHTML = await response.text();
  else part.textContent = "This could not be loaded. Reload the page to try again.";
  settle();
}

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const ids = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children]) if (child.id && !ids.has(child.id)) child.remove();
  let place = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    let match = place;
    while (child.id && match && match.id !== child.id) match = match.nextSibling;
    if (match?.nodeName !== child.nodeName || (match.id || "") !== (child.id || "")) {
      old.insertBefore(child, place);
      continue;
    }
    while (place !== match) place = removed(place);
    morph(match, child);
    place = match.nextSibling;
  }
  while (place) place = removed(place);
}

function removed(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const full = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clock = new Intl.DateTimeFormat("en-GB", { hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3 });

function showTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const text = { relative: fromNow, full: full.format, clock: clock.format }[time.dataset.style](at);
    if (time.textContent !== text) time.textContent = text;
    time.title ||= full.format(at);
  }
}

function fromNow(at) {
  const seconds = (at - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? ["second", 1];
  if (unit === "second" && seconds <= 0) return "just now";
  return relative.format(Math.round(seconds / size), unit);
}
