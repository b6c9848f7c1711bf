// Brings part of the page up to date in place. Replacing its elements would lose a click that is half made,
// the focus and the selected text, each time that a trace grows.

const keyOf = (node: Node) => (node instanceof HTMLElement ? node.dataset.key : undefined);

/** Marks an element as the same one from one patch to the next, wherever it is among its siblings. */
export function keyed<T extends HTMLElement>(key: string, element: T) {
  element.dataset.key = key;
  return element;
}

/** Makes `parent`'s children like `wanted`. Those with no key are matched in order. */
export function patch(parent: Element, wanted: Node[]) {
  const present = [...parent.childNodes];
  const byKey = new Map(present.map((node) => [keyOf(node), node]));
  const unkeyed = present.filter((node) => keyOf(node) === undefined).values();
  const children = wanted.map((model) => {
    const key = keyOf(model);
    const node = key === undefined ? unkeyed.next().value : byKey.get(key);
    return node?.nodeName === model.nodeName ? update(node, model) : model;
  });
  const kept = new Set(children);
  for (const node of present) if (!kept.has(node)) node.remove();

  // Moving a node is removing it, so one with selected text stays where it is, and the others move around it.
  const isInUse = (node: Node) => getSelection()!.containsNode(node, true);
  const focused = document.activeElement as HTMLElement | null;
  let next: Node | null = null;
  for (const node of children.toReversed()) {
    const isNew = node.parentNode !== parent;
    const isBefore =
      !isNew && (!next || node.compareDocumentPosition(next) & Node.DOCUMENT_POSITION_FOLLOWING);
    if (isNew || (node.nextSibling !== next && !(isBefore && isInUse(node)))) parent.insertBefore(node, next);
    next = node;
  }
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}

function update(node: Node, model: Node): Node {
  if (!(node instanceof HTMLElement && model instanceof HTMLElement)) {
    if (node.nodeValue !== model.nodeValue) node.nodeValue = model.nodeValue;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...model.getAttributeNames()])) {
    const value = model.getAttribute(name);
    if (value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    // The page's security policy forbids setting this one as an attribute.
    else if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  node.onclick = model.onclick;
  patch(node, [...model.childNodes]);
  return node;
}
