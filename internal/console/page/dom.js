// Every string becomes a text node or an attribute. Nothing here parses markup.

function build(element, classes, attributes, children) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return element;
}

function builder(create) {
  return (selector, ...rest) => {
    const [tag, ...classes] = selector.split(".");
    const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
    return build(create(tag), classes, attributes, rest);
  };
}

// h("p.note", {title: "optional"}, children...) makes an element, and svg() one in SVG.
export const h = builder((tag) => document.createElement(tag));
export const svg = builder((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));

const identity = (node) => `${node.nodeName} ${node.id} ${node.classList?.[0]}`;

// patch changes only what differs, so focus, selection and animations survive an update.
export function patch(parent, children) {
  children.forEach((next, i) => {
    let old = parent.childNodes[i];
    while (old && identity(old) !== identity(next)) old = old.nextSibling;
    while (old && parent.childNodes[i] !== old) parent.childNodes[i].remove();
    if (!old) parent.insertBefore(next, parent.childNodes[i] ?? null);
    else if (old.nodeType !== Node.TEXT_NODE) patchElement(old, next);
    else if (old.data !== next.data) old.data = next.data;
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patchElement(old, next) {
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // the page's policy forbids setting the attribute
    else old.setAttribute(name, value);
  }
  patch(old, [...next.childNodes]);
}
