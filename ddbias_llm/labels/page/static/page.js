// What the page does. It moves on only when the server has said that an answer is on the disk.

import { buildQuestions, button, byId, showLabels, showProgress, showRow, showText } from "./view.js";

const REPORT_MILLISECONDS = 2000; // between reports that this rater still holds their row
const PATIENCE_MILLISECONDS = 15000;
const SKIP_REASONS = ["Cannot judge it", "Text is broken", "Rubric does not fit"];
const NO_SERVER = "The server does not answer. Once it is started again, go on here.";
const HAS_KEYBOARD = matchMedia("(hover: hover)").matches;

const token = new URLSearchParams(location.search).get("token");
let task; // the rubric, the criteria and their buttons
let rater = "";
let screen = null; // as the server last sent it
let heldId = null; // of the row that awaits this rater's answer, also while they look at an earlier one
let labels = new Map(); // that are chosen for the row on the screen
let current = 0; // the criterion that the next key answers
let isBusy = false;
let hasSaved = false;
let moves = 0; // A report's reply is out of date if this has changed meanwhile.

async function ask(path, body) {
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const sending = body && { method: "POST", body: JSON.stringify({ rater, ...body }) };
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  const response = await fetch(`api/${path}`, { headers, signal, ...sending }).catch(() => {
    throw new Error(NO_SERVER);
  });
  const reply = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw new Error(reply.detail);
  return reply;
}

/** Show the screen that a request brings, and say whether it came. Otherwise all stays as it is. */
async function move(path, body, failure = "") {
  if (isBusy) return false;
  isBusy = true;
  moves += 1;
  try {
    show(await ask(path, body));
    return true;
  } catch (error) {
    showText("problem", failure + error.message);
    return false;
  } finally {
    isBusy = false;
  }
}

function show(next) {
  screen = next;
  const { row } = screen;
  const given = row?.given;
  if (!given) heldId = row?.id ?? null;
  const draft = row && (readDraft() ?? given);
  labels = new Map(Object.entries(draft?.labels ?? {}));
  current = given ? 0 : Math.max(firstUnanswered(), 0);

  showRow(row);
  showProgress(screen);
  showLabels(task, labels, current);
  showText("problem", "");
  showText("status", given ? `Your row ${screen.number}: ${inWords(given)}` : firstHint());
  byId("note").value = draft?.note ?? "";
  byId("note").hidden = !draft?.note;
  byId("reason").value = "";
  byId("skipping").hidden = byId("welcome").hidden = true;
  byId("actions").hidden = false;
  byId("back").disabled = !screen.before;
  byId("forward").hidden = !given;
  byId("add-note").disabled = byId("skip").disabled = !row;
  awaitKeys();
}

function firstHint() {
  if (!HAS_KEYBOARD || !screen.row || screen.before) return "";
  if (task.searched) return "Type part of a class's name, and press Enter. Escape frees the other keys.";
  return task.typed ? "Type a number, and press Enter." : "Press a label's key to save it and go on.";
}

function awaitKeys() {
  const box = HAS_KEYBOARD && screen.row && byId("questions").children[current].querySelector("input");
  byId("main").tabIndex = -1;
  (box || byId("main")).focus();
  if (box) box.select();
}

function inWords(answer) {
  if (answer.skip) return `skipped (${answer.skip})`;
  const caption = label => task.buttons.find(one => one.label === label)?.caption ?? label;
  return task.criteria.map(name => caption(answer.labels[name])).join(", ");
}

// A draft is a note and some labels that are not yet saved. It outlasts a reload, and a look at another row.

const draftKey = () => JSON.stringify([rater, screen.row.id]);
const readDraft = () => JSON.parse(sessionStorage.getItem(draftKey()));
const currentDraft = () => ({ labels: Object.fromEntries(labels), note: byId("note").value });
const keepDraft = () => sessionStorage.setItem(draftKey(), JSON.stringify(currentDraft()));
const firstUnanswered = () => task.criteria.findIndex(name => !labels.has(name));

function choose(number, label) {
  if (isBusy) return;
  labels.set(task.criteria[number], label);
  keepDraft();
  const unanswered = firstUnanswered();
  const isRevising = screen.row.given && number < task.criteria.length - 1;
  if (unanswered >= 0) current = unanswered;
  else if (isRevising) current = number + 1;
  else save(currentDraft());
  showLabels(task, labels, current);
  awaitKeys();
}

async function save(answer) {
  const key = draftKey();
  if (!(await move("answer", { id: screen.row.id, ...answer }, "Not saved. "))) return;
  sessionStorage.removeItem(key);
  showText("status", `Saved: ${inWords(answer)}`);
  if (!hasSaved && !HAS_KEYBOARD) byId("rubric").open = false; // On a phone it takes the text's room.
  hasSaved = true;
}

function skip(reason) {
  if (reason.trim()) save({ skip: reason, note: byId("note").value });
}

function back() {
  if (screen.before) move("earlier", { id: screen.before });
}

/** Leave an earlier row, and save whatever was changed in it. */
function forward() {
  const given = screen.row?.given;
  if (!given) return;
  if (readDraft() && firstUnanswered() < 0) save(currentDraft());
  else if (readDraft() && given.skip) skip(given.skip);
  else if (screen.after) move("earlier", { id: screen.after });
  else move("next", { id: heldId });
}

function openNote() {
  byId("note").hidden = false;
  byId("note").focus();
}

function toggleSkipping() {
  byId("skipping").hidden = !byId("skipping").hidden;
  byId("questions").hidden = !byId("skipping").hidden;
  showText("status", byId("skipping").hidden ? "" : "Why? Skipping hard rows biases the result.");
  awaitKeys();
}

function stepCriterion(step) {
  current = (current + step + task.criteria.length) % task.criteria.length;
  showLabels(task, labels, current);
  awaitKeys();
}

/** Return what a key does at this moment, if anything. */
function actionFor(key) {
  const anywhere = {
    arrowleft: back,
    b: back,
    arrowright: forward,
    r: () => (byId("rubric").open = !byId("rubric").open),
  };
  if (!screen.row) return anywhere[key];
  const onRow = { ...anywhere, n: openNote, s: toggleSkipping, ...(task.searched && { "/": awaitKeys }) };
  if (!byId("skipping").hidden) {
    const reason = SKIP_REASONS[Number(key) - 1];
    return reason ? () => skip(reason) : { ...onRow, escape: toggleSkipping }[key];
  }
  const chosen = task.buttons.find(one => one.key === key);
  if (chosen) return () => choose(current, chosen.label);
  const steps = { arrowup: () => stepCriterion(-1), arrowdown: () => stepCriterion(1) };
  return { ...onRow, ...(task.criteria.length > 1 && steps) }[key];
}

function onKey(event) {
  if (!screen || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches("#note, #reason")) {
    const endsNote = event.target.id === "note" && event.key === "Enter" && !event.shiftKey;
    if (!(endsNote || event.key === "Escape")) return;
    event.preventDefault();
    awaitKeys();
    return;
  }
  if (event.target.matches(".search input")) {
    if (event.key === "Escape" && !event.target.value) byId("main").focus();
    if (event.target.value || !["ArrowLeft", "ArrowRight"].includes(event.key)) return;
  }
  const action = actionFor(event.key.toLowerCase());
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) action(); // A key that is held down must not label rows unseen.
}

/** Keep the hold on this rater's row, and learn of the others' progress. */
async function report() {
  if (!screen || isBusy) return;
  const movesBefore = moves;
  const next = await ask("next", { id: heldId }).catch(error => {
    if (byId("problem").hidden) showText("problem", error.message);
  });
  if (!next || moves !== movesBefore) return;
  if (byId("problem").textContent === NO_SERVER) showText("problem", "");
  const isAtWork = screen.row && (screen.row.given || readDraft());
  if (!isAtWork && next.row?.id !== screen.row?.id) show(next);
  else showProgress({ row: screen.row, progress: next.progress });
}

async function start(name) {
  rater = name.trim();
  if (!(await move("next", {}))) return askForName();
  sessionStorage.setItem("rater", rater);
  localStorage.setItem("rater", rater);
  showText("rater", rater);
}

function askForName() {
  if (screen) ask("leave", {}).catch(() => {}); // Failing that, the row is freed after a while.
  screen = heldId = null;
  moves += 1;
  sessionStorage.removeItem("rater");
  for (const id of ["row", "end", "questions", "note", "skipping", "actions", "rater"]) byId(id).hidden = true;
  byId("welcome").hidden = false;
  byId("name").value = localStorage.getItem("rater") ?? "";
  byId("name").focus();
  byId("name").select();
}

function onSubmit(id, action) {
  byId(id).onsubmit = event => {
    event.preventDefault();
    action();
  };
}

async function load() {
  task = await ask("task");
  byId("rubric").hidden = !task.rubric;
  byId("rubric-text").textContent = task.rubric;
  buildQuestions(task, choose);
  byId("reasons").append(...SKIP_REASONS.map((reason, place) => button(reason, `${place + 1}`, () => skip(reason))));

  byId("back").onclick = back;
  byId("forward").onclick = forward;
  byId("add-note").onclick = openNote;
  byId("skip").onclick = toggleSkipping;
  byId("rater").onclick = askForName;
  byId("note").oninput = keepDraft;
  onSubmit("welcome", () => start(byId("name").value));
  onSubmit("skipping", () => skip(byId("reason").value));
  document.addEventListener("keydown", onKey);
  setInterval(report, REPORT_MILLISECONDS);

  const name = sessionStorage.getItem("rater");
  if (name) await start(name);
  else askForName();
}

load().catch(error => showText("problem", error.message));
