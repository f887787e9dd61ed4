// Keyboard shortcuts. An element with data-key="x" is clicked or focused by that key. The page works without this file.

const queryAll = (selector) => [...document.querySelectorAll(selector)];

function moveFocus(step) {
  const rows = queryAll("a.row");
  const index = rows.indexOf(document.activeElement);
  rows[Math.min(Math.max(index + step, 0), rows.length - 1)]?.focus();
}

function toggleDetails() {
  const elements = queryAll("main details");
  const open = elements.some((element) => !element.open);
  for (const element of elements) element.open = open;
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (key === "Escape" && document.querySelector(":popover-open")) return;
  if (target.matches("input, textarea, select")) {
    if (key === "Escape" || (key === "Enter" && target.matches("textarea") && !event.shiftKey)) {
      event.preventDefault();
      target.blur();
    }
    return;
  }
  const bound = queryAll("[data-key]").find((element) => element.dataset.key === key);
  // Key repeat must not submit reviews of the following runs.
  if (bound && event.repeat && bound.matches("button")) return;
  if (bound) bound.matches("input, textarea") ? bound.focus() : bound.click();
  else if (key === "j" || key === "k") moveFocus(key === "j" ? 1 : -1);
  else if (key === "e") toggleDetails();
  else return;
  event.preventDefault();
});

for (const select of queryAll("select")) select.addEventListener("change", () => select.form.requestSubmit());

// Leave empty filters out of the URL.
for (const form of queryAll("form:not([method])")) {
  form.addEventListener("formdata", ({ formData }) => {
    for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  });
}

if (matchMedia("(max-width: 860px)").matches) for (const sidebar of queryAll("details.sidebar")) sidebar.open = false;

// Focus the row of the run that was just open, or the first row of a new sample.
const parameters = new URLSearchParams(location.search);
const lastRun = document.referrer && new URL(document.referrer).searchParams.get("id");
const rows = queryAll("a.row");
const lastRow = rows.find((row) => new URL(row.href).searchParams.get("id") === lastRun);
(lastRow ?? (parameters.has("sample") ? rows[0] : null))?.focus();

document.querySelector(".run-layout mark")?.scrollIntoView({ block: "center" });
