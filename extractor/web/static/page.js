// Conveniences only: every screen works with plain links and forms.
import { listenToForms } from "./forms.js";
import { listenToKeys } from "./keys.js";
import { listenToHistory, prepare } from "./screen.js";

listenToForms();
listenToKeys();
listenToHistory();
prepare();

document.addEventListener("click", async (event) => {
  const { target } = event;
  if (target.matches(".dismiss")) {
    event.preventDefault();
    target.closest(".toast").remove();
  }
  if (!target.matches("[data-copy]")) return;
  await navigator.clipboard.writeText(document.getElementById(target.dataset.copy).textContent);
  target.textContent = "Copied";
});
