// Send forms without leaving the page, so that a refusal or an ended session never loses what was typed.
import { isForAnother, load, show, toast } from "./screen.js";

// A second press within this time of a new screen was still meant for the old one.
const SETTLE_MS = 500;
const LAST_TRIAL = `last trial of ${document.body.dataset.viewer}`;

let isSending = false;
let wantsUndo = false;
let settling;
let awaitingSignIn = null;

export const isBusy = () => document.documentElement.ariaBusy === "true";

// During an action, it is that action which is to be undone, once it is done.
export function undo() {
  if (isSending) wantsUndo = true;
  else document.querySelector(".undo")?.click();
}

function complain(form, text) {
  document.querySelector(".problem")?.remove();
  if (!form.matches(".stack")) return toast(text);
  const banner = Object.assign(document.createElement("p"), { className: "banner bad problem", role: "alert" });
  banner.textContent = text;
  form.prepend(banner);
  banner.scrollIntoView({ block: "nearest" });
}

function bodyOf(form, submitter) {
  const fields = new FormData(form, submitter);
  return form.enctype === "multipart/form-data" ? fields : new URLSearchParams(fields);
}

async function send(form, submitter) {
  const { files } = form.querySelector("[type=file]") ?? {};
  if (files?.[0]?.size > Number(form.dataset.mostBytes)) {
    return complain(form, "That file is too large for the page. Use the command line for it.");
  }
  const body = bodyOf(form, submitter);
  const loaded = await load(form.getAttribute("action"), { method: "POST", body }).catch(() => null);
  if (!loaded) return complain(form, "The server did not answer. What you typed is kept, so try again.");
  if (loaded.needsSignIn) {
    awaitingSignIn = [form, submitter];
    return document.getElementById("sign-in").showModal();
  }
  if (form.closest("#sign-in") && loaded.page.querySelector("[action='/sign-in'][data-native]") === null) {
    if (isForAnother(loaded.page.body.dataset.viewer)) return;
    form.reset();
    form.closest("dialog").close();
    return send(...awaitingSignIn);
  }
  if (!loaded.isScreen) {
    return complain(form, loaded.page.getElementById("failure")?.textContent ?? "The server failed.");
  }
  if (form.id === "trial") rememberTrial(body);
  show(loaded.page);
  if (files) document.querySelector("[type=file]").files = files;
}

async function onSubmit(event) {
  const form = event.target;
  if (form.method !== "post" || form.matches("[data-native]")) return;
  event.preventDefault();
  if (isSending) return form.querySelector(".undo") && undo();
  const screen = document.body;
  wantsUndo = false;
  isSending = true;
  clearTimeout(settling);
  document.documentElement.ariaBusy = "true";
  try {
    await send(form, event.submitter);
  } finally {
    isSending = false;
    settling = setTimeout(() => (document.documentElement.ariaBusy = null), SETTLE_MS);
  }
  if (wantsUndo && document.body !== screen) undo();
}

// The paste stays in this tab's storage, out of the address and the history, until the next sign-in.
function rememberTrial(body) {
  const text = body.toString();
  // Browsers keep about five million characters.
  if (text.length < 1_000_000) sessionStorage.setItem(LAST_TRIAL, text);
  else sessionStorage.removeItem(LAST_TRIAL);
}

function repeatTrialAfterBack() {
  const form = document.getElementById("trial");
  const saved = sessionStorage.getItem(LAST_TRIAL);
  if (!form || !saved || performance.getEntriesByType("navigation")[0]?.type === "navigate") return;
  for (const [name, value] of new URLSearchParams(saved)) {
    const control = form.elements[name];
    if (control.type === "checkbox") control.checked = true;
    else control.value = value;
  }
  form.requestSubmit();
}

function onDrop(event) {
  const input = document.querySelector("[type=file]");
  if (!input || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type !== "drop") return;
  if (event.dataTransfer.files.length > 1) return complain(input.form, "Drop one file, or a zip of several.");
  input.files = event.dataTransfer.files;
  input.form.requestSubmit();
}

export function listenToForms() {
  document.addEventListener("submit", onSubmit);
  // The second click of a double click would land on whatever has moved under the pointer.
  document.addEventListener("click", (event) => {
    if (event.detail > 1 && isBusy() && event.target.closest("button, a")) event.preventDefault();
  });
  document.addEventListener("change", ({ target }) => {
    if (target.matches("[data-submit]") && target.form.checkValidity()) target.form.requestSubmit();
  });
  document.addEventListener("dragover", onDrop);
  document.addEventListener("drop", onDrop);
  if (location.pathname === "/sign-in") sessionStorage.clear();
  repeatTrialAfterBack();
}
