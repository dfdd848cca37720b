// Writes each <time> in the reader's own zone, in the style that its data-style names.

/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const full = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
// Canadian English writes a date as 2026-01-31.
const exact = new Intl.DateTimeFormat("en-CA", {
  year: "numeric",
  month: "2-digit",
  day: "2-digit",
  hourCycle: "h23",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  fractionalSecondDigits: 3,
});

/** @type {Record<string, (at: Date) => string>} */
const STYLES = { relative: fromNow, full: full.format, exact: exact.format };

/** @param {ParentNode} root */
export function showTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const text = STYLES[time.dataset.style ?? "full"](at);
    if (time.textContent !== text) time.textContent = text;
    time.title ||= full.format(at);
  }
}

/** @param {Date} at */
function fromNow(at) {
  const seconds = (at.getTime() - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? ["second", 1];
  if (unit === "second" && seconds <= 0) return "just now";
  return relative.format(Math.round(seconds / size), unit);
}
