// Describes elements, and brings the page in line with a description. Elements that stay keep their focus and scroll.
// Text only ever becomes a text node or an attribute's value, so users' text cannot become markup.

const LIVE_PROPERTIES = ["value", "checked"];

// Describes an element. Of its attributes, `onEVENT` is a handler, a new `key` makes a new element, and `draw` is
// called with the element after each render. Children may be nested in arrays, and false or null shows nothing.
export function h(tag, attributes, ...children) {
  return { tag, attributes: attributes ?? {}, children };
}

function setAttributes(element, attributes) {
  const before = element.described ?? {};
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name];
    if (name.startsWith("on") || LIVE_PROPERTIES.includes(name)) {
      if (element[name] !== value) element[name] = value ?? null;
    } else if (name !== "key" && name !== "draw" && value !== before[name]) {
      if (value == null || value === false) element.removeAttribute(name);
      else element.setAttribute(name, value === true ? "" : value);
    }
  }
  element.described = attributes;
}

function fits(node, child) {
  if (!child?.tag) return node?.nodeType === Node.TEXT_NODE;
  return node?.localName === child.tag && node.described.key === child.attributes.key;
}

function update(parent, children, draws) {
  const nodes = [...parent.childNodes];
  const flat = children.flat(Infinity);
  flat.forEach((child, index) => {
    let node = nodes[index];
    if (!fits(node, child)) {
      node = child?.tag ? document.createElement(child.tag) : document.createTextNode("");
      if (nodes[index]) nodes[index].replaceWith(node);
      else parent.append(node);
    }
    if (child?.tag) {
      if (child.children.length || !child.attributes.draw) update(node, child.children, draws);
      setAttributes(node, child.attributes);
      if (child.attributes.draw) draws.push(() => child.attributes.draw(node));
    } else {
      const text = child == null || child === false ? "" : String(child);
      if (node.data !== text) node.data = text;
    }
  });
  for (const node of nodes.slice(flat.length)) node.remove();
}

export function render(parent, children) {
  const draws = [];
  update(parent, children, draws);
  for (const draw of draws) draw();
}

let drawPage = null;
let isDue = false;

export function onRedraw(callback) {
  drawPage = callback;
  drawPage();
}

// Has the page drawn again, once for all the changes of one event.
export function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    drawPage();
  });
}

export function areSame(first, second) {
  return first?.length === second.length && second.every((item, index) => item === first[index]);
}

// Returns a function that gives its last result again for as long as its arguments stay the same.
export function memoized(compute) {
  let last = null;
  return (...inputs) => {
    if (!areSame(last?.inputs, inputs)) last = { inputs, result: compute(...inputs) };
    return last.result;
  };
}
