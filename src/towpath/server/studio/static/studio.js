import { submit } from "./actions.js";
import { paint, zoom } from "./graph.js";
import { go, onChange, start } from "./live.js";

const root = document.documentElement;

function remember(name, value) {
  document.cookie = `towpath_${name}=${encodeURIComponent(value)}; path=/; max-age=31536000; samesite=lax`;
}

function switchTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  remember("theme", (root.dataset.theme = isDark ? "light" : "dark"));
}

function filter(form) {
  go(`?${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`);
}

async function stay(link) {
  await go(link.href);
  if (link.matches(".lane")) document.getElementById("task").scrollIntoView({ block: "nearest", behavior: "smooth" });
}

addEventListener("click", (event) => {
  const target = event.target.closest("a, button");
  if (!target) return;
  const { dataset } = target;
  if (target.id === "theme") switchTheme();
  if (dataset.zoom) zoom(Number(dataset.zoom) || dataset.zoom);
  if (dataset.opens) document.getElementById(dataset.opens).showModal();
  if ("closes" in dataset) target.closest("dialog").close();
  if ("stay" in dataset && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    stay(target);
  }
});

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") === "post") return; // The browser itself signs out.
  event.preventDefault();
  if (form.dataset.post) submit(form, event.submitter);
  else filter(form);
});

addEventListener("input", ({ target }) => {
  if (target.id === "own-name") remember("user", target.value);
  if (target.form && "filter" in target.form.dataset) {
    clearTimeout(target.form.timer);
    target.form.timer = setTimeout(filter, 200, target.form);
  }
});

addEventListener("keydown", (event) => {
  if (event.target.matches("input, textarea, select") || event.ctrlKey || event.metaKey) return;
  const target = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  target.focus();
  target.click();
});

// Else a run that goes on would move time travel to its newest checkpoint, in the middle of an edit.
const pinned = document.querySelector("[data-pin]");
if (pinned) history.replaceState(null, "", pinned.dataset.pin);

onChange(paint);
start();
