// Tells the server the reader's time zone, in which the days of a filter begin and end.

addEventListener("input", (event) => {
  const { type, form } = /** @type {HTMLInputElement} */ (event.target);
  const zone = form?.elements.namedItem("zone");
  if (type === "date" && zone instanceof HTMLInputElement) {
    zone.value = Intl.DateTimeFormat().resolvedOptions().timeZone;
  }
});
