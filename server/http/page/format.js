// Elements, words and numbers. Whatever the job has named becomes a text node, and never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, children = [], className = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Both leave alone what has not changed, so that it stays selected.
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export function setLines(id, lines) {
  if (byId(id).textContent === lines.join("")) return;
  byId(id).replaceChildren(...lines.map((line) => element("li", [line])));
}

export const colourOf = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// "running" for JOB_STATE_RUNNING.
export const word = (value) => value.replace(/^(\w+_STATE|VERDICT|TIME_SOURCE)_/, "").toLowerCase();

export const count = (number) => Number(number).toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rounded = (number, digits = 3) => String(Number(Number(number).toPrecision(digits)));

// Takes seconds, or a Duration's JSON.
export function duration(given) {
  const seconds = parseFloat(given);
  if (seconds >= 1 || seconds === 0) return `${rounded(seconds)} s`;
  return seconds >= 1e-3 ? `${rounded(seconds * 1e3)} ms` : `${rounded(seconds * 1e6)} µs`;
}

// Clears a canvas, and returns a context that draws in CSS pixels.
export function prepare(canvas, width, height) {
  canvas.style.height = `${height}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  return context;
}
