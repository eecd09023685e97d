// Finding the code and the tables in a text. They only get another font and direction, and every character is kept.

const FENCE = /^\s*(```|~~~)/;
const TABLE_LINE = /\|.*\||[│┃─━]|^[-+=: |]{5,}$|\S\t+\S|\S {3,}\S/;
const MAX_TABLE_WIDTH = 200; // characters. A table's lines are not wrapped, which would hide most of a paragraph.
const CODE_LINE = /^(\t| {2,})(?![-*•] |\d+[.)] )\S|([{}]|\);|\):)\s*$|^(import|#include|SELECT|\$) |^[\w.]+ = \S/;
const RIGHT_TO_LEFT = /[\p{Script=Arabic}\p{Script=Hebrew}\p{Script=Syriac}\p{Script=Thaana}]/u;
const QUOTED = /(`[^`\n]+`)/;
const LATIN_RUN = /([A-Za-z_](?:[ -~]*[!-~])?)/;
const SIGN_OF_CODE = /\w[([]|[={]/;

/** Cut a text into parts. Each has the `kind` of a class in the style sheet, or none if it is prose. */
export function textParts(text) {
  const lines = text.split(/(?<=\n)/);
  const kinds = lineKinds(lines.map(line => line.trimEnd()));
  const blocks = [];
  lines.forEach((line, number) => {
    if (number && kinds[number] === kinds[number - 1]) blocks.at(-1).text += line;
    else blocks.push({ kind: kinds[number], text: line });
  });
  return blocks.flatMap(block => (block.kind === "" || block.kind === "code" ? withinLines(block) : [block]));
}

function lineKinds(lines) {
  let isFenced = false;
  const isInTable = lines.map(line => line.length <= MAX_TABLE_WIDTH && TABLE_LINE.test(line) && !CODE_LINE.test(line));
  const kinds = lines.map((line, number) => {
    const isFence = FENCE.test(line);
    if (isFence) isFenced = !isFenced;
    if (isFence || isFenced) return "fenced";
    return isInTable[number] && (isInTable[number - 1] || isInTable[number + 1]) ? "table scrolls" : "";
  });

  // One line of code makes its whole paragraph code.
  let start = 0;
  for (let end = 0; end <= lines.length; end += 1) {
    if (lines[end] && !kinds[end]) continue;
    if (lines.slice(start, end).some(line => CODE_LINE.test(line))) kinds.fill("code", start, end);
    start = end + 1;
  }
  return kinds;
}

/** Set apart what stands in backticks, and code within a sentence that runs from right to left. */
function withinLines({ kind, text }) {
  const runsLeftwards = RIGHT_TO_LEFT.test(text);
  return text.split(QUOTED).flatMap((part, place) => {
    if (place % 2) return [{ kind: "quoted", text: part }];
    const runs = runsLeftwards ? part.split(LATIN_RUN) : [part];
    const isExpression = (run, number) => number % 2 && SIGN_OF_CODE.test(run);
    return runs.map((run, number) => ({ kind: isExpression(run, number) ? `${kind} expression` : kind, text: run }));
  });
}
