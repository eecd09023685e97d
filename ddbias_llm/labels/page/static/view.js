// Putting things on the screen. Every text goes in as text, and never as markup.

const LONG_CONTEXT = 400; // characters, from which a context stands beside or below the texts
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

/** Make a line of buttons for each criterion. `choose` takes the criterion's number and a label. */
export function buildQuestions(task, choose) {
  const lines = task.criteria.map((name, number) => {
    const title = name === "label" ? [] : [element("h2", {}, name)];
    const buttons = task.buttons.map(({ caption, key, label }) => button(caption, key, () => choose(number, label)));
    const box = task.typed ? [numberBox(task.typed, name, label => choose(number, label))] : [];
    return element("div", { className: "question", role: "group", ariaLabel: name }, ...title, ...buttons, ...box);
  });
  byId("questions").replaceChildren(...lines);
}

function numberBox({ low, high }, name, choose) {
  const placeholder = `${low} to ${high} ↵`;
  const box = element("input", { type: "number", min: low, max: high, step: "any", placeholder, ariaLabel: name });
  const onsubmit = event => {
    event.preventDefault();
    if (box.value) choose(box.valueAsNumber);
  };
  return element("form", { onsubmit }, box);
}

/** Mark the labels that are chosen, and the criterion that the next key answers. */
export function showLabels(task, labels, current) {
  task.criteria.forEach((name, number) => {
    const line = byId("questions").children[number];
    line.classList.toggle("current", number === current);
    line.querySelectorAll("button").forEach((shown, place) => {
      shown.ariaPressed = task.buttons[place].label === labels.get(name);
    });
    const box = line.querySelector("input");
    if (box) box.value = labels.get(name) ?? "";
  });
}

export function showRow(row) {
  byId("row").hidden = byId("questions").hidden = !row;
  if (!row) return;
  const isPair = row.texts.length === SIDES.length;
  const panes = row.texts.map((text, side) => {
    const title = element("h2", {}, isPair ? SIDES[side] : "Text to label");
    return element("section", {}, title, element("div", { className: "text", dir: "auto" }, text));
  });
  byId("texts").replaceChildren(...panes);
  byId("context").hidden = !row.context;
  byId("context-text").textContent = row.context;
  byId("row").classList.toggle("single", !isPair);
  byId("row").classList.toggle("long", row.context?.length > LONG_CONTEXT);
  byId("main").scrollTop = 0;
}

export function showProgress({ row, progress }) {
  const { done, total, skipped } = progress;
  const parts = [`${done} of ${progress.is_estimate ? "about " : ""}${total} rows`];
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
