// Keeps fetching the page, and changes only what has changed.
import { applyFilter } from "./filter.js";
import { holdOrder, isReading, keepPlace } from "./place.js";

const interval = 2000;
const timeout = 5000;
const sortButton = document.getElementById("sort");

// latest is the last page that the appliance has sent, as text.
let latest = null;
let title = document.title;

function parse(text) {
  return new DOMParser().parseFromString(text, "text/html");
}

function morph(selector, fresh) {
  Idiomorph.morph(document.querySelector(selector), fresh.querySelector(selector), {
    callbacks: {
      beforeNodeMorphed: (shown, next) => !shown.isEqualNode(next),
      // The reader opens and closes rows.
      beforeAttributeUpdated: (name) => name !== "open",
    },
  });
}

function draw(fresh) {
  applyFilter(fresh);
  morph("#state", fresh);
  morph("main", fresh);
  title = fresh.title;
}

function showStale(isStale) {
  document.getElementById("stale").hidden = !isStale;
  document.body.classList.toggle("stale", isStale);
  document.title = isStale ? "🔴 no answer - tsappliance" : title;
}

// fetchPage returns "" if the appliance does not answer.
async function fetchPage() {
  try {
    const answer = await fetch(location.pathname, { signal: AbortSignal.timeout(timeout) });
    return await answer.text();
  } catch {
    return "";
  }
}

function update(text) {
  const fresh = parse(text);
  // What a proxy says in the appliance's place has no apps.
  const isStale = fresh.getElementById("apps") === null;
  if (!isStale) {
    latest = text;
    const isHeld = isReading() && holdOrder(fresh);
    draw(fresh);
    sortButton.hidden = !isHeld;
  }
  showStale(isStale);
}

// A hidden tab is refreshed too, since its title is still in view.
async function refresh() {
  const text = await fetchPage();
  setTimeout(refresh, interval);
  keepPlace(() => update(text));
}

sortButton.addEventListener("click", () => {
  sortButton.hidden = true;
  draw(parse(latest));
  scrollTo(0, 0);
});

setTimeout(refresh, interval);
