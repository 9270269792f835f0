// Conveniences only: every screen works with plain links and forms.
"use strict";

const queue = [...document.querySelectorAll(".queued")];

function focusCard(card) {
  card?.focus({ preventScroll: true });
  card?.scrollIntoView({ block: "nearest" });
}

function closeConfirmations(except) {
  for (const open of document.querySelectorAll(".confirm[open]")) {
    if (open.contains(except)) continue;
    if (open.contains(document.activeElement)) open.querySelector("summary").focus();
    open.open = false;
  }
}

function press(control) {
  if (control.matches("input")) return control.focus();
  control.click();
  control.closest(".confirm[open]")?.querySelector("button").focus();
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") return closeConfirmations(null);
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) return event.target.form?.requestSubmit();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea, select")) return;

  const card = event.target.closest(".queued");
  const step = { j: 1, k: -1 }[event.key];
  if (step && queue.length) {
    closeConfirmations(null);
    return focusCard(card ? queue[queue.indexOf(card) + step] : queue[0]);
  }
  // A key that is held down must not approve the whole queue.
  if (event.repeat) return;
  const controls = (queue.length ? card : document)?.querySelectorAll("[data-key]") ?? [];
  const control = [...controls].find((candidate) => candidate.dataset.key === event.key);
  if (control) {
    event.preventDefault();
    press(control);
  }
});

document.addEventListener("click", (event) => closeConfirmations(event.target));

for (const select of document.querySelectorAll("[data-submit]")) {
  select.addEventListener("change", () => select.form.requestSubmit());
}

// Browsers offer the clipboard on localhost and over HTTPS only.
for (const button of navigator.clipboard ? document.querySelectorAll("[data-copy]") : []) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(document.getElementById(button.dataset.copy).textContent);
    button.textContent = "Copied";
  });
}

// A reload should not repeat the notice.
const address = new URL(location);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
}
