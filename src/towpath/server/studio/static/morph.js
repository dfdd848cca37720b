// Makes an element like a fresh copy of it by changing only what differs, so that focus, scrolling,
// selected text and half-written answers stay.
//
// An element with data-keep is left alone while its id is the same. One that the fresh copy lacks
// is first sent the event "towpath:remove", which bubbles. It stays if that event is cancelled.

/**
 * @param {Element} old
 * @param {Element} fresh It is taken apart.
 */
export function morph(old, fresh) {
  if (old.hasAttribute("data-keep") || fresh.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    const isUsers = name === "open" || (name === "tabindex" && old === document.activeElement);
    if (isUsers || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
function morphChildren(old, fresh) {
  const matches = matchChildren(old, fresh);
  /** @type {Set<Node>} */
  const matched = new Set(matches.values());
  for (const child of [...old.children]) {
    if (matched.has(child)) continue;
    const leaving = new Event("towpath:remove", { bubbles: true, cancelable: true });
    if (child.dispatchEvent(leaving)) child.remove();
  }
  let place = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = matches.get(child);
    if (match) {
      while (place && !matched.has(place)) place = passed(place);
      if (place === match) place = match.nextSibling;
      else old.insertBefore(match, place);
      morph(match, /** @type {Element} */ (child));
    } else if (child instanceof Text && place instanceof Text) {
      rewrite(place, child.data);
      place = place.nextSibling;
    } else {
      while (place instanceof Element && !matched.has(place)) place = place.nextSibling;
      old.insertBefore(child, place);
    }
  }
  while (place) place = passed(place);
}

/**
 * Return the old child that each fresh one stands for. That is the one with its id, or else one
 * that holds an id which it holds too, or else the next of its kind.
 * @param {Element} old
 * @param {Element} fresh
 */
function matchChildren(old, fresh) {
  /** @type {Map<Node, Element>} */
  const matches = new Map();
  const free = new Set(old.children);
  for (const keysOf of [ownId, innerIds, kind]) {
    /** @type {Map<string, Element[]>} */
    const byKey = new Map();
    for (const child of [...free].reverse()) {
      for (const key of keysOf(child)) byKey.get(key)?.push(child) ?? byKey.set(key, [child]);
    }
    for (const child of fresh.children) {
      for (const key of matches.has(child) ? [] : keysOf(child)) {
        const match = byKey.get(key)?.pop();
        if (!match || !free.delete(match)) continue;
        matches.set(child, match);
        break;
      }
    }
  }
  return matches;
}

/** @param {Element} element */
function ownId({ id, nodeName }) {
  return id ? [`${nodeName} ${id}`] : [];
}

/** @param {Element} element */
function innerIds(element) {
  if (element.id) return [];
  return [...element.querySelectorAll("[id]")].map(({ id }) => `${element.nodeName} ${id}`);
}

/** @param {Element} element */
function kind({ id, nodeName, classList }) {
  return id ? [] : [`${nodeName} ${classList[0]}`];
}

/**
 * Return the node after this one, which is removed unless it is an element that was told to stay.
 * @param {ChildNode} node
 */
function passed(node) {
  const next = node.nextSibling;
  if (!(node instanceof Element)) node.remove();
  return next;
}

/**
 * Change a text. If it has only grown, what was selected in it stays selected.
 * @param {Text} node
 * @param {string} text
 */
function rewrite(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}
