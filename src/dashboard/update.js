// Fetches the page again and changes only what differs, so that focus, scroll, selection and typing stay.

const PAUSE_MS = 3000;
const PATIENCE_MS = 20000;

/**
 * An element with an id is the same element wherever it moves. Others are matched in order.
 * @param {Node} node
 * @returns {string}
 */
function identity(node) {
  return node instanceof Element ? `${node.nodeName}#${node.id}` : node.nodeName;
}

/**
 * Makes `shown` like `fresh`, which it takes apart.
 * @param {Node} shown
 * @param {Node} fresh
 * @returns {void}
 */
function morph(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!(shown instanceof Element && fresh instanceof Element)) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);

  const spare = Map.groupBy(shown.childNodes, identity);
  const children = [...fresh.childNodes].map((child) => {
    const kept = spare.get(identity(child))?.shift();
    if (kept) morph(kept, child);
    return kept ?? child;
  });
  for (const child of [...spare.values()].flat()) child.remove();
  let next = shown.firstChild;
  for (const child of children) {
    // Moving an element would take the focus from it, so the others move around it.
    while (next && next !== child && child.contains(document.activeElement)) {
      const passed = next;
      next = next.nextSibling;
      passed.remove();
    }
    if (child === next) next = child.nextSibling;
    else shown.insertBefore(child, next);
  }
}

/** @returns {Promise<void>} */
async function update() {
  if (!document.querySelector("#pause:checked")) {
    try {
      const reply = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
      if (!fresh.getElementById("cut-off")) throw new Error("another program has the port");
      document.title = fresh.title;
      morph(document.body, fresh.body);
    } catch {
      document.getElementById("cut-off")?.removeAttribute("hidden");
    }
  }
  setTimeout(update, PAUSE_MS);
}

setTimeout(update, PAUSE_MS);
