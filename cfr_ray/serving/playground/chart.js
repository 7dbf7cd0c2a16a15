// A small line chart, as an SVG that stretches to the width it is given.

import {create} from "./turn.js";

const WIDTH = 240;
const HEIGHT = 72;

/** Return a chart of `points`, which are {value, when}. A null value leaves a gap.
 *
 * The axis runs from `low` to `high`, `format` writes a value, and `rule` is drawn as a dashed line.
 */
export function lineChart(label, points, {low, high, format, rule}) {
  const step = WIDTH / points.length;
  const y = value => HEIGHT * (1 - (value - low) / (high - low));
  const svg = shape("svg", {viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label});
  if (rule !== undefined) svg.append(shape("path", {class: "rule", d: `M0 ${y(rule)}H${WIDTH}`}));

  const moves = points.map(({value}, at) => {
    if (value === null) return "";
    const continues = at > 0 && points[at - 1].value !== null;
    return `${continues ? "L" : `M${at * step} ${y(value)}L`}${(at + 1) * step} ${y(value)}`;
  });
  svg.append(shape("path", {class: "line", d: moves.join("")}));
  points.forEach(({value, when}, at) => {
    if (value === null) return;
    const tooltip = shape("title", {}, `${when}: ${format(value)}`);
    svg.append(shape("rect", {x: at * step, width: step, height: HEIGHT}, tooltip));
  });

  const ends = (className, ...texts) => create("div", {className}, ...texts.map(text => create("span", {}, text)));
  const times = ends("times", points[0].when, points.at(-1).when);
  return create("div", {className: "chart"}, ends("values", format(high), format(low)), svg, times);
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
