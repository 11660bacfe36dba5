// Replaces the page's content with the appliance's latest, and keeps the place in it.
"use strict";

const interval = 2000;

async function refresh() {
  // Replacing the content would undo a selection, or take the keyboard's place away.
  const inUse = !getSelection().isCollapsed || document.querySelector("a:focus-visible") !== null;
  if (!document.hidden && !inUse) {
    let fresh = null;
    try {
      const answer = await fetch(location.pathname, { signal: AbortSignal.timeout(5000) });
      fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    } catch {
      // The notice below says so.
    }
    const content = fresh?.querySelector("main");
    document.getElementById("stale").hidden = Boolean(content);
    if (content) {
      document.querySelector("main").replaceWith(content);
      document.title = fresh.title;
    }
  }
  setTimeout(refresh, interval);
}

setTimeout(refresh, interval);
