// Putting things on the screen. Every text goes in as text, and never as markup.

import { textParts } from "./text.js";

const LONG_CONTEXT = 400; // characters, from which a context stands beside or below the texts
const SHORT_LINE = 10; // characters on a criterion's buttons, up to which its name stands beside them on a phone
const SIDES = ["A", "B"];

export const byId = id => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The second click of a double one does nothing, since it would answer the next row unseen. */
export function button(caption, key, action) {
  const onclick = event => event.detail < 2 && action();
  const hint = key && key !== caption ? [" ", element("kbd", {}, key)] : [];
  return element("button", { type: "button", onclick }, caption, ...hint);
}

export function showText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).hidden = !text;
}

export function showLongText(place, text) {
  const nodes = textParts(text).map(({ kind, text }) => (kind ? element("span", { className: kind }, text) : text));
  place.replaceChildren();
  for (const node of nodes) place.append(node);
  return place;
}

/**
 * Make a line of buttons for each criterion. The handlers take the criterion's number: `choose` with a label,
 * `type` with what its box holds, and `enter` alone, when that box gets the focus.
 */
export function buildQuestions(task, { choose, type, enter }) {
  const isShort = !task.searched && task.buttons.map(one => one.caption).join("").length <= SHORT_LINE;
  const lines = task.criteria.map((name, number) => {
    const title = name === "label" ? [] : [element("h2", {}, name)];
    const buttons = task.buttons.map(({ caption, key, label }) => button(caption, key, () => choose(number, label)));
    const parts = task.searched ? withSearch(buttons) : [...buttons];
    if (task.typed) {
      for (const one of buttons) one.tabIndex = -1; // Tab goes from box to box.
      const handlers = { oninput: event => type(number, event.target.value), onfocus: () => enter(number) };
      parts.push(...numberBox(task.typed, name, handlers));
    }
    const className = isShort ? "question short" : "question";
    return element("div", { className, role: "group", ariaLabel: name }, ...title, ...parts);
  });
  byId("questions").replaceChildren(...lines);
}

/** It is a box for text, since a browser's box for numbers drops what it does not expect, and so makes 75 of 7,5. */
function numberBox({ low, high, is_pair: isPair }, name, handlers) {
  const inputMode = low < 0 ? "text" : "decimal"; // A phone's keys for decimals have no minus.
  const about = { className: "number", placeholder: `${low} to ${high}`, ariaLabel: name, autocomplete: "off" };
  const box = element("input", { ...about, inputMode, ...handlers });
  return isPair ? [box, element("small", {}, `${low}: A is better. ${high}: B is better.`)] : [box];
}

const wordsOf = text => text.toLowerCase().normalize("NFKC").split(/[\s_-]+/).filter(Boolean);

/** Put a box above many buttons. Typing leaves those that match, and Enter presses the one that is marked. */
function withSearch(buttons) {
  const placeholder = `Find one of ${buttons.length} classes`;
  const box = element("input", { type: "search", placeholder, ariaLabel: placeholder, autocomplete: "off" });
  const list = element("div", { className: "classes" }, ...buttons);
  const names = new Map(buttons.map(one => [one, wordsOf(one.textContent).join(" ")]));
  let matches = buttons;
  let marked;

  function mark(one) {
    marked?.classList.remove("marked");
    marked = one;
    marked?.classList.add("marked");
    marked?.scrollIntoView({ block: "nearest" });
  }

  function filter() {
    const words = wordsOf(box.value);
    const typed = words.join(" ");
    matches = buttons.filter(one => words.every(word => names.get(one).includes(word)));
    for (const one of buttons) one.hidden = !matches.includes(one);
    list.classList.toggle("none", !matches.length);
    const best = matches.find(one => names.get(one) === typed) ?? matches.find(one => names.get(one).startsWith(typed));
    mark(typed ? (best ?? matches[0]) : undefined);
  }

  box.oninput = filter;
  box.onkeydown = event => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step || !matches.length) return;
    event.preventDefault();
    mark(marked ? matches.at((matches.indexOf(marked) + step) % matches.length) : matches[0]);
  };
  const clear = () => {
    box.value = "";
    filter();
  };
  list.onclick = event => event.target.matches("button") && clear();
  const onsubmit = event => {
    event.preventDefault();
    marked?.click();
  };
  return [element("form", { className: "search", onsubmit, onreset: clear }, box), list];
}

/** Mark the labels that are saved, those that only the draft has, and the criterion that the next key answers. */
export function showLabels(task, saved, draft, current) {
  task.criteria.forEach((name, number) => {
    const line = byId("questions").children[number];
    const label = draft.labels[number] ?? saved[number];
    const isSaved = label === saved[number];
    line.classList.toggle("current", number === current);
    line.querySelectorAll("button").forEach((shown, place) => {
      shown.ariaPressed = task.buttons[place].label !== label ? "false" : isSaved ? "true" : "mixed";
    });
    const box = line.querySelector(".number");
    if (!box) return;
    const text = draft.typed[number] ?? String(label ?? "");
    if (box.value !== text) box.value = text;
    box.classList.toggle("unsaved", !isSaved || number in draft.typed);
  });
}

export function scrollToCriterion(number) {
  const line = byId("questions").children[number];
  line.scrollIntoView({ block: "nearest" });
  line.querySelector(".classes [aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
}

export function showRow(row) {
  byId("row").hidden = byId("questions").hidden = !row;
  if (!row) return;
  const isPair = row.texts.length === SIDES.length;
  const panes = row.texts.map((text, side) => {
    const title = element("h2", {}, isPair ? SIDES[side] : "Text to label");
    return element("section", {}, title, showLongText(element("div", { className: "text" }), text));
  });
  byId("texts").replaceChildren(...panes);
  byId("context").hidden = !row.context;
  showLongText(byId("context-text"), row.context ?? "");
  for (const search of document.querySelectorAll(".search")) search.reset();
  byId("row").classList.toggle("single", !isPair);
  byId("row").classList.toggle("long", row.context?.length > LONG_CONTEXT);
  byId("main").scrollTop = 0;
}

export function showProgress({ row, progress }) {
  const { skipped, second_opinions_done: repeated, second_opinions_left: toRepeat } = progress;
  const done = progress.done + repeated;
  const total = progress.total + repeated + toRepeat;
  const parts = [`${done} of ${progress.is_estimate ? "about " : ""}${total} rows`];
  if (repeated + toRepeat) parts[0] += ` (${repeated + toRepeat} for a second rater)`;
  if (skipped) parts.push(`${skipped} skipped`);
  showText("progress", parts.join(" · "));
  Object.assign(byId("bar"), { hidden: false, max: total || 1, value: total ? done : 1 });
  showText("end", row ? "" : lastWords(progress));
}

function lastWords({ stage, second_opinions_left: secondOpinions }) {
  if (stage === "settled") return "These labels are enough to decide, so you can stop. They are all saved.";
  if (stage === "open") return "Other raters have the last rows, so you can stop. Your labels are saved.";
  const others = secondOpinions ? ` Rows that still need a second rater: ${secondOpinions}.` : "";
  return `No rows are left for you, so you can stop. Your labels are saved.${others}`;
}
