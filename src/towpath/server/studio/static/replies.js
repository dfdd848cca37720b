// Shows a reply's tokens as they stream, until the page has the finished message.
//
// The page names the run's event stream, and the checkpoint whose messages it shows. Only tokens
// that came after that checkpoint are shown here, so no text is doubled or missed between the two.

import { all } from "./dom.js";
import { refresh, update } from "./live.js";

/**
 * @typedef {object} Reply The text so far of one message.
 * @property {string} task
 * @property {number} seq The event that its first token came after.
 * @property {string} text
 * @property {boolean} isFinished Its task has completed, and so will not stream it again.
 */

const CHANGES = ["checkpoint", "run_waiting", "run_succeeded", "run_failed", "run_cancelled"];
const PAUSE_MS = 40;

/** @type {Map<string, Reply>} */
const replies = new Map();
/** @type {EventSource | null} */
let source = null;
let [address, run, position] = ["", "", "0"];
let [timer, isPageBehind, isRefreshing] = [0, false, false];

/** Follow the run that the page names, and show its replies. Call this after each change. */
export function showReplies() {
  const [place] = all(document, ".stream");
  // A browser has few connections to one server, so a hidden tab holds none.
  const wanted = (!document.hidden && place?.dataset.events) || "";
  const after = Number(place?.dataset.after);
  const hasGivenUp = source?.readyState === EventSource.CLOSED && wanted.endsWith("follow=true");
  if (wanted !== address || hasGivenUp) follow(wanted, after);
  if (!place) return;
  for (const [key, reply] of replies) if (reply.seq < after) replies.delete(key);
  for (const old of all(place, "article")) if (!replies.has(old.id)) old.remove();
  for (const [key, { text }] of replies) {
    const shown = (document.getElementById(key) ?? place.appendChild(article(key))).lastChild;
    const node = /** @type {Text} */ (shown?.firstChild);
    if (text.length > node.length) node.appendData(text.slice(node.length));
  }
}

/**
 * @param {string} wanted The address of a run's events, or "" to follow none.
 * @param {number} after
 */
function follow(wanted, after) {
  source?.close();
  source = null;
  address = wanted;
  if (!wanted) return;
  if (run !== wanted.split("?")[0]) {
    [run, position] = [wanted.split("?")[0], String(after)];
    replies.clear();
  }
  const own = new EventSource(`${wanted}&after=${position}`);
  source = own;
  on(own, "token", ({ task, data }) => {
    const key = `reply-${task}-${data.message}`;
    const reply = replies.get(key) ?? {
      task,
      seq: parseInt(position, 10),
      text: "",
      isFinished: false,
    };
    replies.set(key, { ...reply, text: reply.text + (data.text ?? "") });
  });
  on(own, "task_completed", ({ task }) => {
    for (const reply of replies.values()) reply.isFinished ||= reply.task === task;
  });
  for (const kind of ["task_failed", "task_started"]) on(own, kind, ({ task }) => abandon(task));
  for (const kind of CHANGES)
    on(own, kind, () => (isPageBehind ||= parseInt(position, 10) > after));
  // The stream of a run that waits ends at once, and the browser would ask again for ever.
  if (wanted.endsWith("follow=false")) own.addEventListener("error", () => own.close());
}

/**
 * Drop the text of an attempt that did not complete, since the next one writes its own.
 * @param {string} task
 */
function abandon(task) {
  for (const [key, it] of replies) if (it.task === task && !it.isFinished) replies.delete(key);
}

/**
 * @param {EventSource} stream
 * @param {string} kind
 * @param {(event: Record<string, any>) => unknown} handle
 */
function on(stream, kind, handle) {
  stream.addEventListener(kind, ({ data, lastEventId }) => {
    position = lastEventId;
    handle(JSON.parse(data));
    if (!timer) timer = setTimeout(catchUp, PAUSE_MS);
  });
}

/** Show all that has come in the last moment, with at most one request for the page at a time. */
async function catchUp() {
  timer = 0;
  update(showReplies);
  while (isPageBehind && !isRefreshing) {
    [isPageBehind, isRefreshing] = [false, true];
    await refresh();
    isRefreshing = false;
  }
}

/** @param {string} id */
function article(id) {
  const [reply, header, text] = ["article", "header", "p"].map((it) => document.createElement(it));
  Object.assign(reply, { id, className: "message streaming", ariaBusy: "true" });
  header.appendChild(document.createElement("b")).append("Assistant");
  text.className = "text";
  text.append(new Text());
  reply.append(header, text);
  return reply;
}
