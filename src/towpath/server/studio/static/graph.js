// Paints statuses on a run's graph, and pans and zooms it by pointer or by keyboard.

import { go } from "./live.js";

const PAN_KEYS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const ZOOM_KEYS = { "+": 1.25, "=": 1.25, "-": 0.8, 0: "fit" };
const SMALLEST_LEGIBLE = 0.6;
const view = { x: 0, y: 0, scale: 1 };
let viewport = null;

export function paint() {
  const card = document.getElementById("graph");
  const found = card?.querySelector(".viewport");
  if (!found) return;
  const statuses = new Map(Object.entries(JSON.parse(card.dataset.paint)));
  for (const node of found.querySelectorAll("[data-node]")) {
    const name = node.dataset.node;
    if (/(^|\/)__(start|end)__$/.test(name)) continue;
    const [status, note] = statuses.get(name) ?? ["unreached", "not reached"];
    const line = node.querySelector(":scope > text + text");
    if (line && line.textContent !== note) line.textContent = note;
    node.dataset.status = status;
    node.ariaCurrent = name === card.dataset.selected ? "true" : null;
    Object.assign(node, { role: "link", tabIndex: 0, ariaLabel: `${name}: ${note}` });
  }
  if (found !== viewport) adopt(found);
}

export function zoom(factor, x = viewport?.clientWidth / 2, y = viewport?.clientHeight / 2) {
  if (!viewport) return;
  if (factor === "fit") return fit(0);
  const scale = Math.min(Math.max(view.scale * factor, 0.02), 4);
  const growth = scale / view.scale;
  show({ x: x - (x - view.x) * growth, y: y - (y - view.y) * growth, scale });
}

function adopt(element) {
  viewport = element;
  viewport.firstElementChild.role = "group";
  viewport.addEventListener("pointerdown", drag);
  viewport.addEventListener("wheel", wheel, { passive: false });
  viewport.addEventListener("keydown", press);
  viewport.addEventListener("focusin", ({ target }) => target.matches("[data-node]:focus-visible") && reveal(target));
  fit(SMALLEST_LEGIBLE);
  const selected = viewport.querySelector("[aria-current]");
  if (selected) reveal(selected);
}

function show(change) {
  Object.assign(view, change);
  viewport.firstElementChild.style.transform = `translate(${view.x}px, ${view.y}px) scale(${view.scale})`;
}

function pan(x, y) {
  show({ x: view.x + x, y: view.y + y });
}

function fit(smallest) {
  const { clientWidth, clientHeight, firstElementChild: svg } = viewport;
  const [width, height] = [svg.width.baseVal.value, svg.height.baseVal.value];
  const scale = Math.max(Math.min(clientWidth / width, clientHeight / height, 1.1) * 0.97, smallest);
  show({ x: (clientWidth - width * scale) / 2, y: Math.max((clientHeight - height * scale) / 2, 0), scale });
}

function reveal(node) {
  const [box, frame] = [node.getBoundingClientRect(), viewport.getBoundingClientRect()];
  const shift = (low, high) => Math.max(frame[low] + 16 - box[low], 0) || Math.min(frame[high] - 16 - box[high], 0);
  pan(shift("left", "right"), shift("top", "bottom"));
}

function select(target) {
  const node = target.closest("[data-node][role=link]");
  if (node) go(`?task=${encodeURIComponent(node.dataset.node)}`);
}

function drag(down) {
  const over = new AbortController();
  let [last, distance] = [down, 0];
  const move = (event) => {
    const [x, y] = [event.clientX - last.clientX, event.clientY - last.clientY];
    [last, distance] = [event, distance + Math.hypot(x, y)];
    pan(x, y);
  };
  const end = ({ type }) => {
    over.abort();
    if (distance < 4 && type === "pointerup") select(down.target);
  };
  addEventListener("pointermove", move, over);
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, end, over);
}

// A bare wheel scrolls the page, unless the graph has been clicked.
function wheel(event) {
  if (!event.ctrlKey && !event.metaKey && !viewport.contains(document.activeElement)) return;
  event.preventDefault();
  const frame = viewport.getBoundingClientRect();
  zoom(Math.exp(-event.deltaY / 500), event.clientX - frame.left, event.clientY - frame.top);
}

function press(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key in PAN_KEYS) pan(...PAN_KEYS[event.key].map((sign) => sign * 50));
  else if (event.key in ZOOM_KEYS) zoom(ZOOM_KEYS[event.key]);
  else if (event.key === "Enter" || event.key === " ") select(event.target);
  else return;
  event.preventDefault();
}
