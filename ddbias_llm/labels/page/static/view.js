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
    const parts = task.searched ? withSearch(buttons) : [...buttons, ...box];
    return element("div", { className: "question", role: "group", ariaLabel: name }, ...title, ...parts);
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
  list.onclick = event => {
    if (!event.target.matches("button")) return;
    box.value = "";
    filter();
  };
  const onsubmit = event => {
    event.preventDefault();
    marked?.click();
  };
  return [element("form", { className: "search", onsubmit }, box), list];
}

/** Mark the labels that are chosen, and the criterion that the next key answers. */
export function showLabels(task, labels, current) {
  task.criteria.forEach((name, number) => {
    const line = byId("questions").children[number];
    line.classList.toggle("current", number === current);
    line.querySelectorAll("button").forEach((shown, place) => {
      shown.ariaPressed = task.buttons[place].label === labels.get(name);
    });
    line.querySelector(".classes [aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
    const box = line.querySelector("input[type=number]");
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
