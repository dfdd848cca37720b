// Ways to find elements that also tell the type checker what they are.

/**
 * Return the element with this id, which the page must have.
 * @param {string} id
 * @param {Document} page
 */
export function byId(id, page = document) {
  const element = page.getElementById(id);
  if (!element) throw new Error(`The page has no #${id}.`);
  return element;
}

/**
 * Return the elements under a root that match a selector.
 * @param {ParentNode} root
 * @param {string} selector
 */
export function all(root, selector) {
  return /** @type {HTMLElement[]} */ ([...root.querySelectorAll(selector)]);
}

/**
 * Return an event's target, or the nearest element around it, that matches a selector.
 * @param {EventTarget | null} target
 * @param {string} selector
 * @returns {HTMLElement | null}
 */
export function around(target, selector) {
  return target instanceof Element ? target.closest(selector) : null;
}
