// Put a screen in place of the current one, and keep what is shown true after Back and while the queue moves.

const REFRESH_MS = 3000;
const VIEWER = "viewer";

let screensShown = 0;

export async function load(address, options) {
  const response = await fetch(address, options);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const needsSignIn = response.redirected && new URL(response.url).pathname === "/sign-in";
  return { page, needsSignIn, isScreen: !needsSignIn && page.querySelector("main.width") !== null };
}

// All tabs share one session. What a tab holds, typed or shown, must not be left for the next person.
export function isForAnother(viewer) {
  if (viewer === undefined || viewer === document.body.dataset.viewer) return false;
  document.documentElement.hidden = true;
  sessionStorage.clear();
  location.replace("/");
  return true;
}

export function show(page) {
  if (isForAnother(page.body.dataset.viewer)) return;
  const isSameScreen = new URL(page.body.dataset.address, location).pathname === location.pathname;
  // A parser without scripts takes what <noscript> holds for ordinary content.
  page.querySelectorAll("noscript").forEach((element) => element.remove());
  document.title = page.title;
  document.body.replaceWith(page.body);
  if (!isSameScreen) scrollTo(0, 0);
  prepare();
}

export function prepare() {
  screensShown += 1;
  if (document.body.dataset.viewer) localStorage.setItem(VIEWER, document.body.dataset.viewer);
  // The address loses its notice, and Back or a reload never sends a form again.
  const address = document.body.dataset.address;
  if (address) history.replaceState(history.state, "", address + location.hash);
  // Browsers offer the clipboard on localhost and over HTTPS only.
  for (const button of document.querySelectorAll("[data-copy]")) button.hidden = !navigator.clipboard;
  focusInView(document.querySelector("[autofocus]"));
  document.querySelector(".problem")?.scrollIntoView({ block: "nearest" });
}

export function focusInView(element) {
  element?.focus({ preventScroll: true });
  element?.scrollIntoView({ block: element.offsetHeight > innerHeight ? "start" : "nearest" });
}

export function toast(text) {
  // One that offers an undo stays.
  document.querySelector(".toast:not(:has(.undo))")?.remove();
  const notice = Object.assign(document.createElement("p"), { className: "toast passing", role: "status" });
  notice.textContent = text;
  document.body.append(notice);
}

// A page in the back/forward cache may be from before a sign-out or a change. It stays hidden until checked.
async function revive() {
  const loaded = await load(location).catch(() => null);
  if (!loaded?.isScreen) return location.reload();
  if (isForAnother(loaded.page.body.dataset.viewer)) return;
  document.documentElement.hidden = false;
  if (!document.querySelector("[data-keep]")) show(loaded.page);
  for (const form of document.querySelectorAll("[autocomplete=off]")) form.reset();
}

async function refresh() {
  const isQuiet = () => !document.querySelector("main select:focus, [aria-busy]") && getSelection().isCollapsed;
  if (document.hidden || !document.querySelector("[data-live]") || !isQuiet()) return;
  const screen = screensShown;
  const loaded = await load(location).catch(() => null);
  if (screen !== screensShown || !isQuiet()) return;
  if (!loaded?.isScreen) return toast("This screen cannot be updated, so it may be out of date.");
  const focused = document.activeElement.closest("main a, main button")?.outerHTML;
  document.querySelector("main").replaceWith(loaded.page.querySelector("main"));
  const controls = [...document.querySelectorAll("main a, main button")];
  controls.find((control) => control.outerHTML === focused)?.focus({ preventScroll: true });
}

async function keepRefreshing() {
  await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

export function listenToHistory() {
  const isScreen = () => document.querySelector("main.width") !== null;
  addEventListener("pagehide", ({ persisted }) => {
    document.documentElement.hidden = persisted && isScreen();
    for (const token of document.querySelectorAll("[type=password]")) token.value = "";
  });
  addEventListener("storage", ({ key, newValue }) => key === VIEWER && isScreen() && isForAnother(newValue));
  if (location.hash === "#signed-out") localStorage.removeItem(VIEWER);
  addEventListener("pageshow", ({ persisted }) => persisted && isScreen() && revive());
  setTimeout(keepRefreshing, REFRESH_MS);
}
