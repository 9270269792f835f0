// The keyboard. In the review queue, a key acts only on the chosen card, and only while that is in view.
import { isBusy, undo } from "./forms.js";
import { focusInView, toast } from "./screen.js";

const SCROLLING_KEYS = ["PageDown", "PageUp", "Home", "End", " "];
const SHARE_IN_VIEW = 0.6;

function isInView(card) {
  const { top, bottom, height } = card.getBoundingClientRect();
  const visible = Math.min(bottom, innerHeight) - Math.max(top, 0);
  return visible >= SHARE_IN_VIEW * Math.min(height, innerHeight);
}

function move(card, step) {
  const queue = [...document.querySelectorAll(".queued")];
  const firstOnScreen = queue.find(isInView) ?? queue.find((other) => other.getBoundingClientRect().bottom > 0);
  focusInView(card && isInView(card) ? queue[queue.indexOf(card) + step] : firstOnScreen);
}

function closeConfirmations(except) {
  for (const open of document.querySelectorAll(".confirm[open]")) {
    if (open.contains(except)) continue;
    if (open.contains(document.activeElement)) open.querySelector("summary").focus();
    open.open = false;
  }
}

function controlFor(key, within) {
  return [...within.querySelectorAll("[data-key]")].find((control) => control.dataset.key === key);
}

function act(event, card) {
  const control = (card && controlFor(event.key, card)) ?? controlFor(event.key, document);
  if (!control) return;
  event.preventDefault();
  const owner = control.closest(".queued");
  if (owner && card && owner !== card) return;
  if (owner && !(card && isInView(card))) return toast("Nothing was done. Press j to choose a card in view.");
  // A key that is held down or pressed twice must not reach the next card.
  if (event.repeat || (isBusy() && control.matches("button"))) return;
  if (control.matches("input")) control.focus();
  else control.click();
}

function onKey(event) {
  const { key, target } = event;
  if (key === "Escape") return closeConfirmations(null);
  if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.form) {
    event.preventDefault();
    return target.form.requestSubmit(target.type === "submit" ? target : null);
  }
  if (event.ctrlKey || event.metaKey || event.altKey || target.closest("input, textarea, select, dialog")) return;

  if (key === "u") return event.repeat || undo();

  const card = target.closest(".queued");
  // Scrolling is animated, so the card would still be in view for a key that follows at once.
  if (SCROLLING_KEYS.includes(key) && (key !== " " || target === card)) return card && target.blur();
  const step = { j: 1, k: -1 }[key];
  if (step) move(card, step);
  else act(event, card);
}

export function listenToKeys() {
  document.addEventListener("keydown", onKey);
  document.addEventListener("click", (event) => closeConfirmations(event.target));
  // Back, a reload and a sign-in all return to the chosen card.
  document.addEventListener("focusin", ({ target }) => {
    const place = target.closest(".queued")?.dataset.place;
    if (place) history.replaceState(history.state, "", place);
  });
}
