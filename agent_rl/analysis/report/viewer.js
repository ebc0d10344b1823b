// The episode viewer. Text from models and environments only ever enters the page as text nodes.
"use strict";

const FULL_COLOUR_NATS = 2;
const byId = (id) => document.getElementById(id);
const samples = JSON.parse(byId("samples").textContent);
const distinct = (values) => [...new Set(values)];
const decimal = (value) => value.toFixed(2).replace("-", "−");

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// The square root keeps the small gaps visible, which are most of them.
function colour(gap) {
  const strength = 0.6 * Math.sqrt(Math.min(1, Math.abs(gap) / FULL_COLOUR_NATS));
  return `rgba(${gap > 0 ? "0, 114, 178" : "213, 94, 0"}, ${strength.toFixed(3)})`;
}

function colourScale() {
  const bar = element("span", "scale");
  const stops = [-1, -0.5, -0.2, 0, 0.2, 0.5, 1].map((x) => `${colour(x * FULL_COLOUR_NATS)} ${50 + 50 * x}%`);
  bar.style.background = `linear-gradient(to right, ${stops.join(", ")})`;
  const unit = "nats. Blue tokens are likelier under the teacher.";
  return element("p", "", `Teacher minus student: −${FULL_COLOUR_NATS}`, bar, `+${FULL_COLOUR_NATS} ${unit}`);
}

function token(text, gap) {
  if (typeof gap !== "number") return text;
  const node = element("span", "token", text);
  node.style.backgroundColor = colour(gap);
  node.title = `teacher − student = ${gap}`;
  return node;
}

function messageNode({ role, actor, pieces, gaps, fold }) {
  const nodes = pieces.map((text, index) => token(text, gaps?.[index]));
  if (fold) {
    const [first, last, repeats] = fold;
    const button = element("button", "unfold", `text loop × ${repeats}`);
    const hidden = nodes.splice(first, last - first, button);
    button.onclick = () => button.replaceWith(...hidden);
  }
  const className = role === "assistant" ? "message assistant" : "message";
  return element("div", className, element("div", "role", actor ?? role), element("pre", "", ...nodes));
}

function transcript({ messages, folds }) {
  const nodes = [];
  let at = 0;
  for (const [fold, stop, repeats, period] of folds) {
    const start = Math.max(at, fold);
    if (start >= Math.min(stop, messages.length)) continue;
    const label = period === 1 ? "Call loop: the action above" : `Cycle: the ${period} actions above`;
    const summary = element("summary", "", `${label}, ${repeats} times in a row`);
    nodes.push(...messages.slice(at, start).map(messageNode));
    nodes.push(element("details", "fold", summary, ...messages.slice(start, stop).map(messageNode)));
    at = stop;
  }
  return [...nodes, ...messages.slice(at).map(messageNode)];
}

function showEpisode(episode) {
  const numbers = ["reward", "completion", "advantage"].filter((key) => episode[key] !== null);
  const facts = [
    episode.outcome,
    `${episode.turns} turn${episode.turns === 1 ? "" : "s"}`,
    `end: ${episode.end}`,
    ...numbers.map((key) => `${key} ${decimal(episode[key])}`),
  ];
  const nodes = [element("h3", "", episode.task), element("p", "", facts.join(" · "))];
  if (episode.graded) nodes.push(colourScale());
  if (episode.teacher_text) {
    const summary = element("summary", "", "What only the teacher saw");
    nodes.push(element("details", "", summary, messageNode({ role: "teacher", pieces: [episode.teacher_text] })));
  }
  nodes.push(...transcript(episode));
  if (episode.omitted) nodes.push(element("p", "", `${episode.omitted} more messages are left out.`));
  if (episode.error) nodes.push(messageNode({ role: "error", pieces: [episode.error] }));
  byId("episode").replaceChildren(...nodes);
  byId("episode").scrollTop = 0;
}

function listItem(episode) {
  const tags = [element("span", `tag ${episode.outcome}`, episode.outcome)];
  tags.push(...episode.loops.map((kind) => element("span", "tag loop", kind)));
  if (episode.graded) tags.push(element("span", "tag", "graded"));
  if (episode.temperature !== null) tags.push(element("span", "tag", `T = ${episode.temperature}`));
  const name = element("div", "", `${episode.task} · sample ${episode.sibling + 1}`);
  const button = element("button", "", name, element("div", "", ...tags));
  button.onclick = () => {
    for (const other of byId("list").children) other.setAttribute("aria-current", other === button);
    showEpisode(episode);
  };
  return button;
}

function matches(episode) {
  const words = byId("search").value.toLowerCase();
  const texts = () => [episode.task, ...episode.messages.map((message) => message.pieces.join(""))];
  return (
    ["any", String(episode.temperature)].includes(byId("temperature").value) &&
    (!byId("failed").checked || episode.outcome !== "solved") &&
    (!byId("looped").checked || episode.loops.length > 0) &&
    (!words || texts().some((text) => text.toLowerCase().includes(words)))
  );
}

// Fills a menu, keeps its choice if that is still on offer, and returns the choice.
function offer(id, values) {
  const chosen = byId(id).value;
  byId(id).replaceChildren(...distinct(values).map((value) => new Option(value, value, false, value === chosen)));
  return byId(id).value;
}

function refresh() {
  const run = offer("run", samples.map((sample) => sample.run));
  const ofRun = samples.filter((sample) => sample.run === run);
  const batch = offer("batch", ofRun.map((sample) => sample.batch));
  const { episodes, read } = ofRun.find((sample) => sample.batch === batch);
  const temperatures = episodes.map((episode) => episode.temperature).filter((value) => value !== null);
  offer("temperature", ["any", ...temperatures.map(String)]);
  const shown = episodes.filter(matches);
  const sampled = ` They were picked from ${read} for variety, so their shares are not the run's.`;
  byId("count").textContent = `Showing ${shown.length} of ${episodes.length} episodes.${read > episodes.length ? sampled : ""}`;
  byId("list").replaceChildren(...shown.map(listItem));
  byId("episode").replaceChildren(element("p", "", "No episode of this batch matches."));
  byId("list").firstChild?.click();
}

byId("filters").addEventListener("change", (event) => event.target.id !== "search" && refresh());
byId("search").addEventListener("input", refresh);
// The page opens on a run that has coloured tokens, if any has.
const opening = samples.find((sample) => sample.episodes.some((episode) => episode.graded)) ?? samples[0];
offer("run", [opening.run]);
offer("batch", [opening.batch]);
refresh();
