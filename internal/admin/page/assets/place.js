// Keeps what the reader looks at where it is, while the page changes around it.

const main = document.querySelector("main");
const rows = ".problem, .app, .node";

// pointer is where the mouse is, or a finger while it is down.
let pointer = null;

function notePointer(event) {
  pointer = { x: event.clientX, y: event.clientY };
}

addEventListener("pointermove", notePointer);
addEventListener("pointerdown", notePointer);
document.documentElement.addEventListener("pointerleave", () => {
  pointer = null;
});

// pointedAt returns the element under the pointer, if that is in a row.
function pointedAt() {
  const element = pointer && document.elementFromPoint(pointer.x, pointer.y);
  return element?.closest(rows) ? element : null;
}

// isReading reports whether sorting the rows would move one that is in use, or undo a selection.
export function isReading() {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(main, true);
  const hasFocus = main.querySelector(":focus-visible") !== null;
  return scrollY > 0 || isSelected || hasFocus || pointedAt() !== null;
}

// holdOrder gives the rows of a fresh page the order of those that are shown, and reports whether that moved an app.
// A new row stays where it is.
export function holdOrder(fresh) {
  holdOrderOf("nodes", fresh);
  return holdOrderOf("apps", fresh);
}

function holdOrderOf(id, fresh) {
  const places = new Map([...document.getElementById(id).children].map((row, place) => [row.id, place]));
  const list = fresh.getElementById(id);
  const sorted = [...list.children];
  const known = sorted.filter((row) => places.has(row.id));
  known.sort((a, b) => places.get(a.id) - places.get(b.id));
  const held = sorted.map((row) => (places.has(row.id) ? known.shift() : row));
  list.replaceChildren(...held);
  return held.some((row, place) => row !== sorted[place]);
}

// anchors lists what should stay in place, the best first, since any of it may go.
function anchors() {
  const pointed = pointedAt();
  if (pointed === null && scrollY === 0) {
    return [];
  }
  const headerEnd = document.querySelector("header").getBoundingClientRect().bottom;
  const inView = [...main.querySelectorAll(".app, .node")].filter((row) => row.getBoundingClientRect().bottom > headerEnd);
  return [pointed, pointed?.closest(".app, .node"), ...inView.slice(0, 10)].filter(Boolean);
}

// scrollExactly makes room first, where the page is too short to scroll so far.
function scrollExactly(y) {
  if (y < 0) {
    document.body.style.setProperty("--room", `${-y}px`);
  } else if (y + innerHeight > document.documentElement.scrollHeight) {
    document.body.style.minHeight = `${y + innerHeight}px`;
  }
  scrollTo(scrollX, Math.max(y, 0));
}

// keepPlace calls change, and then scrolls by as much as that has moved the reader's row.
export function keepPlace(change) {
  const before = anchors().map((element) => ({ element, top: element.getBoundingClientRect().top }));
  change();
  document.body.style.removeProperty("--room");
  document.body.style.removeProperty("min-height");
  const anchor = before.find(({ element }) => element.getClientRects().length > 0);
  const moved = anchor ? anchor.element.getBoundingClientRect().top - anchor.top : 0;
  if (Math.abs(moved) >= 1) {
    scrollExactly(scrollY + moved);
  }
}
