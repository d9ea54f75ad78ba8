// Making and updating elements. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";

/** `h("a.quiet", {href}, "text")`. The attributes are optional; null and false are left out anywhere. */
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  return fill(document.createElement(tag), classes, rest);
}

export function svg(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  return fill(document.createElementNS(SVG, tag), classes, rest);
}

export const byId = (id) => document.getElementById(id);

function fill(element, classes, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  for (const child of nodes(rest)) element.append(child);
  return element;
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;
const nodes = (children) =>
  children
    .flat(Infinity)
    .filter(isGiven)
    .map((child) => (child instanceof Node ? child : new Text(child)));

/**
 * Make these the parent's children by changing only what differs, which keeps focus, scrolling and selected
 * text. Elements with `data-id` keep their identity when they move. Listeners are not carried over.
 */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const ids = new Set(wanted.map(idOf));
  for (const old of [...parent.children]) if (idOf(old) && !ids.has(idOf(old))) old.remove();
  const known = new Map([...parent.children].filter(idOf).map((old) => [idOf(old), old]));
  let place = parent.firstChild;
  for (const fresh of wanted) {
    const old = idOf(fresh) ? known.get(idOf(fresh)) : place && !idOf(place) && place;
    const node = old && old.nodeName === fresh.nodeName ? update(old, fresh) : fresh;
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
  while (place) {
    const next = place.nextSibling;
    place.remove();
    place = next;
  }
}

const idOf = (node) => node.dataset?.id;

function update(old, fresh) {
  if (old.type === "checkbox") old.checked = fresh.checked;
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (!old.isEqualNode(fresh)) {
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes)
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    patch(old, [...fresh.childNodes]);
  }
  return old;
}

/** Clicks on `data-do="NAME"` within the root call `handlers[NAME]`, whatever is patched in later. */
export function onClick(root, handlers) {
  root.addEventListener("click", (event) => {
    const element = event.target.closest("[data-do]");
    handlers[element?.dataset.do]?.(element, event);
  });
}
