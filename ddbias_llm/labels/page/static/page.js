// What the page does. It keeps two rules:
// - What it shows as saved is on the disk, under the task that it shows. All else is a draft, and is marked as one.
// - No key that was meant for a box or for one row answers another row.

import { NO_SERVER, NO_SUCH_ROW, OTHER_ANSWER, OTHER_TASK, ask } from "./server.js";
import {
  buildQuestions, button, byId, scrollToCriterion, showLabels, showLongText, showProgress, showRow, showText,
} from "./view.js";

const REPORT_MILLISECONDS = 2000; // between reports that this rater still holds their row
const UNSEEN_MILLISECONDS = 250; // A key that comes sooner after a row has appeared was meant for the one before.
const SKIP_REASONS = ["Cannot judge it", "Text is broken", "Rubric does not fit"];
const NOT_SAVED = "Not saved. ";
const NEW_TASK = "The task has changed, so read it again. What you had not yet saved was dropped.";
const HAS_KEYBOARD = !matchMedia("(pointer: coarse)").matches;
const LINE_PIXELS = 48;
const PAGE_SHARE = 0.85; // of the visible text, by which a key scrolls

const tab = String(Math.random());
let task; // the rubric, the criteria and their buttons
let rater = "";
let screen = null; // as the server last sent it
let heldId = null; // of the row that awaits this rater's answer, also while they look at an earlier one
let draft = emptyDraft();
let current = 0; // the criterion that the next key answers
let hasSaved = false;

// The draft is what the rater has entered on this row, and the disk lacks. It outlasts a reload and a look elsewhere.

function emptyDraft() {
  return { labels: {}, typed: {}, note: null }; // Labels, and the texts in their boxes, are by the criterion's number.
}

const storageKey = name => JSON.stringify([task.version, rater, name]);
const recall = name => JSON.parse(sessionStorage.getItem(storageKey(name)));
const remember = (name, value) => sessionStorage.setItem(storageKey(name), JSON.stringify(value));

const given = () => screen?.row?.given;
const savedLabels = () => task.criteria.map(name => (given()?.skip === "" ? given().labels[name] : undefined));
const chosenLabels = () => savedLabels().map((label, number) => draft.labels[number] ?? label);
const firstUnanswered = () => chosenLabels().indexOf(undefined);
const note = () => draft.note ?? given()?.note ?? "";
const hasDraft = () => draft.note !== null || Object.keys({ ...draft.labels, ...draft.typed }).length > 0;

/** Drop from the draft what the disk has, keep the rest, and show both. */
function showDraft() {
  const saved = savedLabels();
  saved.forEach((label, number) => {
    if (draft.labels[number] === label) delete draft.labels[number];
    if (draft.typed[number] === "" && (draft.labels[number] ?? label) === undefined) delete draft.typed[number];
  });
  if (document.activeElement !== byId("note") && byId("note").value !== note()) byId("note").value = note();
  if (draft.note?.trim() === (given()?.note ?? "")) draft.note = null;
  if (screen.row) remember(screen.row.id, { ...draft, replaces: given()?.version });
  showLabels(task, saved, draft, current);
  byId("note").classList.toggle("unsaved", draft.note !== null);
  showText("status", statusInWords());
}

function statusInWords() {
  if (!byId("skipping").hidden) return "Why? Skipping hard rows biases the result.";
  if (hasDraft()) return "Not saved yet";
  if (given()) return `Your row ${screen.number}: ${inWords(given())}`;
  if (!HAS_KEYBOARD || !screen.row || screen.before) return "";
  if (task.searched) return "Type part of a class's name, and press Enter. Escape frees the other keys.";
  return task.typed ? "Type a number, and press Enter." : "Press a label's key to save it and go on.";
}

function inWords(answer) {
  if (answer.skip) return `skipped (${answer.skip})`;
  const caption = label => task.buttons.find(one => one.label === label)?.caption ?? label;
  return task.criteria.map(name => caption(answer.labels[name])).join(", ");
}

/** Return the answer that the draft makes, if it is a whole one. A skipped row stays so until it has every label. */
function draftedAnswer() {
  if (firstUnanswered() >= 0) return given()?.skip ? { skip: given().skip, note: note() } : null;
  const labels = chosenLabels();
  return { labels: Object.fromEntries(task.criteria.map((name, number) => [name, labels[number]])), note: note() };
}

/** Read a number. A comma is a decimal one, unless it may stand between thousands. */
function readNumber(text) {
  const plain = text.normalize("NFKC").trim();
  const isNumber = /^-?(\d+[.,]?\d*|[.,]\d+)$/.test(plain) && !/^-?[1-9]\d*,\d{3}$/.test(plain);
  return isNumber ? Number(plain.replace(",", ".")) : NaN;
}

/** Make labels of what is typed in the boxes, and say whether all could be read. An emptied box keeps its label. */
function takeTyped() {
  for (const [number, text] of Object.entries(draft.typed)) {
    const { low, high } = task.typed;
    const label = readNumber(text);
    if (text.trim() && !(low <= label && label <= high)) {
      showText("problem", `${NOT_SAVED}“${text.slice(0, 20)}” is not a number from ${low} to ${high}.`);
      goToCriterion(Number(number));
      return false;
    }
    if (text.trim()) draft.labels[number] = label;
    delete draft.typed[number];
    showText("problem", "");
  }
  showDraft();
  return true;
}

// Requests go one at a time, so each starts from what the one before has brought.

let lastTurn = Promise.resolve();
let turns = 0; // that wait or run
let isLeaving = false; // the row on the screen
let unseenTimer = null;
let hasIgnoredKeys = false;
let screens = 0; // A turn that has waited is out of date if this has changed meanwhile.
let actions = 0; // A report's reply is out of date if this has changed meanwhile.

const send = (path, body) => ask(path, { rater, tab, task: task.version, ...body });
const isUnseen = () => isLeaving || unseenTimer !== null;

function inTurn(work, afterwards) {
  const screensBefore = screens;
  turns += 1;
  actions += 1;
  document.body.ariaBusy = true;
  lastTurn = lastTurn
    .then(() => screens === screensBefore && work())
    .catch(showFailure)
    .finally(() => {
      turns -= 1;
      afterwards?.();
      document.body.ariaBusy = turns > 0;
    });
  return lastTurn;
}

/** Do something that brings another row. If it fails, all stays as it is. */
function leave(work) {
  if (isLeaving) return;
  isLeaving = true;
  return inTurn(work, () => (isLeaving = false));
}

async function showFailure(error) {
  if (error.status === OTHER_TASK) {
    sessionStorage.setItem("notice", NEW_TASK);
    location.reload();
    return new Promise(() => {}); // Nothing more is to happen on this page.
  }
  let advice = "";
  if (error.status === OTHER_ANSWER) {
    const onDisk = await send("earlier", { id: screen.row.id }).catch(() => null);
    if (onDisk) show(onDisk);
    if (onDisk) advice = " That one is shown. Answer again to replace it.";
  }
  showText("problem", error.message + advice);
}

function sendAnswer(path, answer) {
  return send(path, { id: screen.row.id, replaces: given()?.version, ...answer }).catch(error => {
    throw Object.assign(error, { message: NOT_SAVED + error.message });
  });
}

/** Save what was changed in an earlier row, and stay on it. */
async function saveChange() {
  if (!given()) return;
  const hasNewLabels = firstUnanswered() < 0 && Object.keys(draft.labels).length > 0;
  if (!hasNewLabels && draft.note === null) return;
  const before = draftedAnswer();
  const labelsBefore = chosenLabels();
  const saved = await sendAnswer("change", before);

  // Meanwhile the rater may have gone back to what was on the disk, and that is a change again.
  chosenLabels().forEach((label, number) => label === labelsBefore[number] || (draft.labels[number] = label));
  draft.note = note() === before.note ? null : note();
  screen = saved;
  showText("problem", "");
  showProgress(screen);
  showDraft();
}

function saveAndGoOn(answer) {
  leave(async () => {
    const next = await sendAnswer("answer", answer);
    remember(screen.row.id, null);
    show(next);
    if (!hasDraft()) showText("status", `Saved: ${inWords(answer)}`);
    if (!hasSaved && !HAS_KEYBOARD) byId("rubric").open = false; // On a phone it takes the text's room.
    hasSaved = true;
  });
}

/** Go to another row, once the changes to this one are saved. */
function goTo(path, id) {
  if (isLeaving || (given() && !takeTyped())) return;
  leave(async () => {
    await saveChange();
    show(await send(path, { id }));
  });
}

function show(next) {
  screen = next;
  screens += 1;
  const { row } = screen;
  if (!given()) heldId = row?.id ?? null;
  remember("place", { heldId, earlierId: given() && row.id });
  const kept = row && recall(row.id);
  draft = kept && kept.replaces === given()?.version ? kept : emptyDraft();

  byId("skipping").hidden = byId("welcome").hidden = true;
  showRow(row);
  showProgress(screen);
  showText("problem", "");
  byId("note").value = note();
  byId("note").hidden = !note();
  byId("reason").value = "";
  byId("actions").hidden = false;
  byId("back").disabled = !screen.before;
  byId("forward").hidden = !given();
  byId("save").hidden = !(row && task.typed);
  byId("add-note").disabled = byId("skip").disabled = !row;
  goToCriterion(Math.max(firstUnanswered(), 0));
  awaitPause();
}

/** Take no answer until the keys have been still for a moment. Dropping just one could make a 5 of 75. */
function awaitPause() {
  clearTimeout(unseenTimer);
  unseenTimer = setTimeout(() => {
    unseenTimer = null;
    hasIgnoredKeys = false;
  }, UNSEEN_MILLISECONDS);
}

// What the rater can do

function goToCriterion(number) {
  current = (number + task.criteria.length) % task.criteria.length;
  showDraft();
  scrollToCriterion(current);
  awaitKeys();
}

function awaitKeys() {
  const isSkipping = !byId("skipping").hidden;
  const line = isSkipping ? byId("skipping") : byId("questions").children[current];
  const box = HAS_KEYBOARD && screen.row && line.querySelector("input");
  (box || byId("main")).focus();
  if (box && !isSkipping) box.select();
}

function choose(number, label) {
  if (isUnseen()) return;
  draft.labels[number] = label;
  delete draft.typed[number];
  confirm(number);
}

/** Go on from a criterion. A whole answer is saved, and an earlier row stays until its last criterion. */
function confirm(number) {
  if (isUnseen() || !takeTyped()) return;
  if (firstUnanswered() >= 0) return goToCriterion(firstUnanswered());
  if (!given() || number === task.criteria.length - 1) return saveAndGoOn(draftedAnswer());
  goToCriterion(number + 1);
  inTurn(saveChange);
}

function type(number, text) {
  draft.typed[number] = text;
  showDraft();
}

function enter(number) {
  current = number;
  showDraft();
}

function skip(reason) {
  if (reason.trim() && !isUnseen()) saveAndGoOn({ skip: reason.trim(), note: note() });
}

function save() {
  if (byId("skipping").hidden) confirm(task.criteria.length - 1);
  else byId("skipping").requestSubmit();
}

function back() {
  if (screen.before) goTo("earlier", screen.before);
}

function forward() {
  if (given()) screen.after ? goTo("earlier", screen.after) : goTo("next", heldId);
}

function openNote() {
  byId("note").hidden = false;
  byId("note").focus();
}

function toggleSkipping() {
  byId("skipping").hidden = !byId("skipping").hidden;
  byId("questions").hidden = !byId("skipping").hidden;
  showDraft();
  awaitKeys();
}

function undoTyping() {
  delete draft.typed[current];
  showText("problem", "");
  goToCriterion(current);
}

const scrollText = pixels => byId("main").scrollBy(0, pixels);

/** Return what a key does where the focus is, if anything. A box in which something is typed keeps its keys. */
function actionFor(key, { target, shiftKey }) {
  const pageHeight = PAGE_SHARE * byId("main").clientHeight;
  const paging = { pagedown: () => scrollText(pageHeight), pageup: () => scrollText(-pageHeight) };
  if (target.id === "note") return key === "escape" || (key === "enter" && !shiftKey) ? awaitKeys : paging[key];
  if (!byId("skipping").hidden) {
    if (key.length === 1 && !target.matches("button")) byId("reason").focus();
    return { ...paging, escape: toggleSkipping }[key];
  }

  const moving = { arrowleft: back, arrowright: forward };
  if (target.matches(".search input")) {
    const whenEmpty = { ...moving, escape: () => byId("main").focus() };
    return { ...paging, ...(target.value ? { escape: () => target.form.reset() } : whenEmpty) }[key];
  }
  const anywhere = { ...paging, ...moving, b: back, r: () => (byId("rubric").open = !byId("rubric").open) };
  if (!screen.row) return anywhere[key];

  const step = by => () => (task.criteria.length > 1 ? goToCriterion(current + by) : scrollText(by * LINE_PIXELS));
  const stepping = { arrowup: step(-1), arrowdown: step(1) };
  const onRow = { ...anywhere, ...stepping, n: openNote, s: toggleSkipping, ...(task.searched && { "/": awaitKeys }) };
  if (target.matches(".number")) {
    const inBox = { ...paging, ...stepping, enter: () => confirm(current), escape: undoTyping };
    const isEdited = current in draft.typed || target.selectionEnd - target.selectionStart < target.value.length;
    return (isEdited ? inBox : { ...onRow, ...inBox, " ": paging.pagedown })[key];
  }
  if (task.typed && /^[-\d.,]$/.test(key)) return void awaitKeys(); // The key goes into the box.
  const chosen = task.buttons.find(one => one.key === key);
  return chosen ? () => choose(current, chosen.label) : onRow[key];
}

function onKey(event) {
  if (!screen || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const key = event.key.toLowerCase();
  const action = actionFor(key, event);
  const couldAnswer = key.length === 1 || key === "enter";
  const isWriting = document.activeElement.matches("#note, #reason") || [openNote, toggleSkipping, back].includes(action);
  if (couldAnswer && (isLeaving || hasIgnoredKeys || (isUnseen() && !isWriting))) {
    event.preventDefault();
    hasIgnoredKeys = true;
    awaitPause();
    if (!isLeaving) showText("status", "Too quick: that key was not taken.");
    return;
  }
  if (!action) {
    if (event.repeat && couldAnswer && !isWriting) event.preventDefault();
    return;
  }
  event.preventDefault();
  if (!(event.repeat && couldAnswer)) action(); // A key that is held down must not label rows unseen.
}

/** Keep the hold on this rater's row, save a change that is left, and learn what others have done. */
async function report() {
  if (!screen || turns) return;
  if (given() && hasDraft()) await inTurn(saveChange);
  const actionsBefore = actions;
  let next;
  try {
    next = await send("next", { id: heldId });
    if (given()) next = await send("earlier", { id: screen.row.id });
  } catch (error) {
    if (actions !== actionsBefore) return;
    if (error.status === NO_SUCH_ROW && !hasDraft()) return goTo("next", heldId);
    if (byId("problem").hidden || error.status === OTHER_TASK) await showFailure(error);
    return;
  }
  if (actions !== actionsBefore || !screen) return;
  if (byId("problem").textContent === NO_SERVER) showText("problem", "");
  const isWriting = !byId("skipping").hidden || document.activeElement === byId("note") || document.activeElement.value;
  const isOtherRow = next.row?.id !== screen.row?.id && !isWriting;
  const isOtherAnswer = given() && next.row.given.version !== given().version;
  if (!hasDraft() && (isOtherRow || isOtherAnswer)) show(next);
  else showProgress({ row: screen.row, progress: next.progress });
}

/** Begin under a name, and after a reload on the row that was shown. */
async function start(name) {
  if (isLeaving) return;
  rater = name.trim();
  await leave(async () => {
    const place = recall("place");
    const next = await send("next", { id: place?.heldId });
    heldId = next.row?.id ?? null;
    show((place?.earlierId && (await send("earlier", { id: place.earlierId }).catch(() => null))) || next);
    sessionStorage.setItem("rater", rater);
    localStorage.setItem("rater", rater);
    showText("rater", rater);
  });
  if (screen) await inTurn(saveChange);
  else askForName();
}

function changeName() {
  if (isLeaving || (given() && !takeTyped())) return;
  leave(async () => {
    await saveChange();
    send("leave").catch(() => {}); // Failing that, the row is freed after a while.
    remember("place", null);
    sessionStorage.removeItem("rater");
    screen = heldId = null;
    askForName();
  });
}

function askForName() {
  for (const id of ["row", "end", "questions", "note", "skipping", "actions", "rater"]) byId(id).hidden = true;
  byId("welcome").hidden = false;
  byId("name").value = rater || (localStorage.getItem("rater") ?? "");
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
  showLongText(byId("rubric-text"), task.rubric);
  buildQuestions(task, { choose, type, enter });
  byId("reasons").append(...SKIP_REASONS.map((reason, place) => button(reason, `${place + 1} ↵`, () => skip(reason))));

  byId("back").onclick = back;
  byId("forward").onclick = forward;
  byId("add-note").onclick = openNote;
  byId("skip").onclick = toggleSkipping;
  byId("save").onclick = save;
  byId("rater").onclick = changeName;
  byId("note").onblur = () => given() && !isLeaving && inTurn(saveChange);
  byId("note").oninput = () => {
    draft.note = byId("note").value;
    showDraft();
  };
  onSubmit("welcome", () => start(byId("name").value));
  // A reason's number needs Enter too, since a reason of one's own may begin with a digit.
  onSubmit("skipping", () => skip(SKIP_REASONS[Number(byId("reason").value) - 1] ?? byId("reason").value));
  document.addEventListener("keydown", onKey);
  setInterval(report, REPORT_MILLISECONDS);

  const notice = sessionStorage.getItem("notice");
  sessionStorage.removeItem("notice");
  const name = sessionStorage.getItem("rater");
  if (name) await start(name);
  else askForName();
  if (notice) showText("problem", notice);
}

load()
  .catch(error => showText("problem", error.message))
  .finally(() => (document.body.ariaBusy = turns > 0));
