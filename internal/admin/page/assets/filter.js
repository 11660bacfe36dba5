// Hides the apps and nodes that lack a word of the filter. A link to a row always shows that row.

const input = document.getElementById("filter");

// applyFilter takes the page that is shown, or one that is about to be.
export function applyFilter(page) {
  const words = input.value.toLowerCase().split(/\s+/);
  for (const row of page.querySelectorAll(".app, .node")) {
    const text = row.textContent.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
}

function showLinkedRow() {
  const row = document.getElementById(location.hash.slice(1));
  if (!row?.matches(".app")) {
    return;
  }
  if (row.hidden) {
    input.value = "";
    applyFilter(document);
  }
  row.querySelector("details").open = true;
  row.scrollIntoView({ block: "nearest" });
}

input.addEventListener("input", () => {
  applyFilter(document);
  scrollTo(0, 0);
});
addEventListener("hashchange", showLinkedRow);
applyFilter(document);
showLinkedRow();
