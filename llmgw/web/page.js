"use strict";
// Everything shown is untrusted text, so it only ever becomes a text node.

const POLL_EVERY = 2000, THIN = 0.14, CURRENT_FOR = 15000, PAGE_SIZE = 60;
const HUES = [205, 150, 10, 180, 95, 330, 228, 125, 350, 70];
const TIME = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit", timeZoneName: "short" };
const TONES = {
  good: ["healthy", "ready", "done", "llmgw", "start", "train"],
  bad: ["down", "failed", "unreachable", "removed", "unknown", "stop", "cancel"],
  dim: ["asleep", "off", "cancelled", "superseded"],
};
const FILTERS = {
  "All": { node: () => true, model: () => true, job: () => true },
  "Needs attention": {
    node: (node) => node.state !== "ready" || node.waits.length || node.cards.some((gpu) => gpu.unusable),
    model: (model) => model.waits.length || ["down", "short", "removed", "unknown"].includes(model.health),
    job: (job) => job.state === "failed",
  },
  "Free GPUs": {
    node: (node) => node.state === "ready" && node.cards.some((gpu) => !gpu.unusable && gpu.parts.every(isNegligible)),
  },
  "Training": { node: (node) => workloads(node).some((part) => part.kind === "job"), job: () => true },
  "Slurm": { node: (node) => node.slurm && node.slurm.phase !== "llmgw" },
};

const byId = (id) => document.getElementById(id);
const views = JSON.parse(byId("data").textContent);
const forUser = document.body.dataset.viewer === "user";
const state = { fleet: null, activity: null, example: null, view: "after", filter: "All", shown: {}, open: new Set(), drawn: {} };

function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes.filter(Boolean));
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) || "warn";
const tag = (word) => el(`span.tag.${tone(word)}`, word);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const gib = (mib) => `${Math.round(mib / 102.4) / 10} GiB`;
const short = (revision) => el("code", revision.slice(0, revision.startsWith("folder-") ? 14 : 7));
const when = (time) => new Date(time).toLocaleString([], TIME);
const workloads = (node) => [...node.cards.flatMap((gpu) => gpu.parts), ...node.on_cpu];
const isNegligible = (part) => part.kind === "reserved" || (part.kind === "foreign" && part.mib <= 1024);
const reasons = (waits) => waits.map((wait) => el("p.dim", wait.reason));

function coloured(element, model) {
  const at = state.fleet.order.get(model) ?? 0;
  element.style.setProperty("--hue", HUES[at % HUES.length]);
  return element;
}

const focusable = (element, key) => ((element.dataset.focus = key), element);

function redraw(id, children) {
  const key = byId(id).contains(document.activeElement) && document.activeElement.dataset.focus;
  byId(id).replaceChildren(...children.flat().filter(Boolean));
  if (key) byId(id).querySelector(`[data-focus="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

function folded(key, head, body) {
  const details = el("details", focusable(el("summary", head), key));
  const fill = () => details.children.length === 1 && details.append(...body().flat(Infinity).filter(Boolean));
  if ((details.open = state.open.has(key))) fill();
  details.addEventListener("toggle", () => (details.open ? (state.open.add(key), fill()) : state.open.delete(key)));
  return details;
}

function section(id, title, items, container, drawOne, extra = []) {
  const most = state.shown[id] || PAGE_SIZE, fingerprint = JSON.stringify([title, items.length, items.slice(0, most)]);
  if (state.drawn[id] === fingerprint) return; // redrawing would clear the user's text selection
  state.drawn[id] = fingerprint;
  const more = items.length > most && focusable(el("button.more", `Show more (${items.length - most} left)`), "more");
  if (more) more.onclick = () => ((state.shown[id] = most + 4 * PAGE_SIZE), draw());
  const body = items.length ? el(container, items.slice(0, most).map(drawOne)) : el("p.dim", "None matches.");
  redraw(id, title ? [el("h2", title[0], el("small", title[1]), extra), body, more] : []);
}

function drawPart(part, total) {
  const transient = ["starting", "draining", "waiting"].includes(part.state), fraction = part.mib / total;
  const span = el(`span.${part.kind}.${transient ? "transient" : ""}.${fraction < THIN ? "thin" : ""}`, part.name);
  span.style.width = `${100 * fraction}%`;
  span.title = [part.name, part.kind === "job" && "training", part.state, gib(part.mib)].filter(Boolean).join(", ");
  return coloured(span, part.name);
}

function drawGpu(gpu) {
  const free = gpu.memory_mib - gpu.parts.reduce((sum, part) => sum + part.mib, 0);
  const rest = (gpu.unusable || free > 0.38 * gpu.memory_mib) && el("span.rest", gpu.unusable || `${Math.floor(free / 1024)} GiB free`);
  const bar = el("div.bar", gpu.parts.map((part) => drawPart(part, gpu.memory_mib)), rest);
  bar.title = [gpu.class, gpu.unusable].filter(Boolean).join(": ");
  const small = gpu.parts.filter((part) => ["model", "job"].includes(part.kind) && part.mib / gpu.memory_mib < THIN);
  const load = [gpu.utilization != null && `${gpu.utilization}%`, gpu.temperature != null && `${gpu.temperature} °C`].filter(Boolean);
  return el("div.gpu", el("span.dim", gpu.index), bar, load.length > 0 && el("span.dim.load", load.join(", ")),
    small.length > 0 && el("div.row.small", small.map(drawName)));
}

const drawName = (part) => coloured(el(`span.key.${part.kind}`, part.name), part.name);

function withLoad(node) {
  const measured = (gpu) => state.activity?.gpus[node.name]?.find?.((each) => each.index === gpu.index) ?? {};
  return { ...node, cards: node.cards.map((gpu) => ({ ...gpu, utilization: measured(gpu).utilization, temperature: measured(gpu).temperature })) };
}

function drawNode(node) {
  const classes = [...new Set(node.cards.map((gpu) => gpu.class))].join(", "), loan = node.slurm;
  const back = loan?.back_at ? `; expected back ${when(loan.back_at)}` : "";
  return el(
    `article.tile.${node.state}`,
    el("div.row", el("h3", node.name), node.state !== "ready" && tag(node.state),
      loan && loan.phase !== "llmgw" && tag(loan.phase), el("span.dim.end", classes || (node.cpus && count(node.cpus, "CPU")) || "")),
    node.cards.map(drawGpu),
    node.on_cpu.length > 0 &&
      el("div.row", el("span.dim", "CPU"), node.on_cpu.map(drawName)),
    loan && (loan.phase !== "llmgw" || loan.changes_at) &&
      el("p.dim", loan.jobs && loan.phase === "lent" ? `${count(loan.jobs, "job")}; ` : "", loan.reason, back),
    reasons(node.waits),
  );
}

function drawModel(model) {
  const wanted = model.min === model.max ? ` of ${model.min} ready` : ` ready, up to ${model.max}`;
  const head = el("div.row", coloured(el("span.swatch.model"), model.name), el("h3", model.name), tag(model.health),
    el("span.dim.end", model.ready + wanted));
  const aliases = model.aliases.length > 0 && el("p.dim", `also called ${model.aliases.join(", ")}`);
  return folded(`model ${model.name}`, [head, aliases, reasons(model.waits)], () =>
    model.replicas.length ? model.replicas.map((replica) => [
      el("div.row", el("code", replica.id), tag(replica.state), replica.where,
        el("span.dim", [replica.profile, ...replica.adapters.map((name) => `:${name}`), replica.message].join(" "))),
      replica.last_lines.length > 0 && el("pre", replica.last_lines.join("\n")),
    ]) : [el("p.dim", "It has no replica.")]);
}

// By kind: the route, and a request's fields beside its model. A form's fields are a list.
const EXAMPLES = {
  chat: ["chat/completions", { messages: [{ role: "user", content: "Hello" }] }],
  completion: ["completions", { prompt: "Once upon a time", max_tokens: 20 }],
  embedding: ["embeddings", { input: "a cat" }],
  rerank: ["rerank", { query: "cats", documents: ["tax law", "a cat"] }],
  transcription: ["audio/transcriptions", ["file=@speech.wav"]],
  speech: ["audio/speech", { input: "Hello", voice: "VOICE" }],
  image: ["images/generations", { prompt: "a lighthouse" }],
  mesh: ["meshes/generations", { image: "BASE64" }],
};

function curlFor(model, base) {
  const [route, fields] = EXAMPLES[model.kind] ?? EXAMPLES.chat;
  const body = Array.isArray(fields) ? [`model=${model.id}`, ...fields].map((field) => `-F ${field}`)
    : ['-H "Content-Type: application/json"', `-d '${JSON.stringify({ model: model.id, ...fields })}'`];
  return [`curl ${base}/${route}`, state.activity.needs_key && '-H "Authorization: Bearer $API_KEY"', ...body].filter(Boolean).join(" \\\n  ");
}

function drawConnect() {
  const models = state.activity.models, base = new URL("v1", location.origin + location.pathname).href;
  const chosen = models.find((model) => model.id === state.example) ?? models.find((model) => model.kind === "chat" && model.id === model.root) ?? models[0];
  section("connect", chosen && ["How to call a model", ""], [[models, chosen, state.activity.needs_key]], "div.list", () => {
    const select = focusable(el("select", models.map((model) => new Option(model.id, model.id, false, model === chosen))), "example");
    select.onchange = () => ((state.example = select.value), draw());
    return chosen && el("div", el("p", "In an OpenAI client, set the base URL to ", el("code", base),
      state.activity.needs_key ? " and give your API key." : ". Any text will do as the API key."),
      el("label.row", "Model", select), el("pre", curlFor(chosen, base)));
  });
}

function drawUsage(matches, groups) {
  const { usage, today } = state.activity, rows = new Map();
  for (const row of usage) {
    const names = groups.map((group) => row[group] || "-"), id = names.join("\n"), tokens = row.prompt_tokens + row.completion_tokens;
    const before = rows.get(id)?.counts ?? [0, 0, 0, 0], isToday = row.day === today;
    rows.set(id, { names, counts: [isToday * row.requests, isToday * tokens, row.requests, tokens].map((count, at) => count + before[at]) });
  }
  const found = [...rows.values()].filter((row) => matches(row.names)).sort((one, other) => other.counts[3] - one.counts[3]);
  const heads = { names: groups.map((group) => (group === "key" ? "API key" : group)), counts: ["requests today", "tokens today", "requests, 7 days", "tokens, 7 days"] };
  section("usage", ["Usage", rows.size ? "days are in UTC" : "no request in the last 7 days"], [heads, ...found], "table.list", (row, at) =>
    el("tr", row.names.map((name) => el(at ? "td" : "th", name)), row.counts.map((count) => el(at ? "td.count" : "th.count", count.toLocaleString("en")))));
}

const isUsedUp = (holder) => holder.tokens_per_day && holder.tokens_today >= holder.tokens_per_day;

function limitsOf(holder) {
  const most = holder.tokens_per_day ? ` of ${holder.tokens_per_day.toLocaleString("en")}` : "";
  return [`${holder.tokens_today.toLocaleString("en")}${most} tokens used today`,
    isUsedUp(holder) && "requests are refused until midnight UTC", holder.max_concurrent && `${count(holder.max_concurrent, "request")} at a time`,
    holder.requests_per_minute && `${count(holder.requests_per_minute, "request")} a minute`, holder.expires && `expires ${when(holder.expires)}`].filter(Boolean).join("; ");
}

function drawForUser(matches) {
  const { key, team, models } = state.activity, ids = new Set(models.map((model) => model.id));
  const isAlias = (model) => model.id !== model.root && ids.has(model.root) && !model.parent;
  const listed = models.filter((model) => !isAlias(model))
    .map((model) => ({ ...model, aliases: models.filter((other) => isAlias(other) && other.root === model.id).map((other) => other.id) }));
  const line = (holder, title) => el(isUsedUp(holder) ? "p.bad" : "p", title + limitsOf(holder));
  drawLines([el("h1", `API key ${key.name}`), line(key, ""), team && line(team, `The team ${team.name}: `)]);
  section("models", ["Your models", listed.length ? "" : "this API key may use none"], listed.filter((model) => matches(model.id, model.aliases)), "div.list", (model) => el("div",
    el("div.row", el("h3", model.id), el("span.dim.end", [model.kind, model.context_length && `context of ${count(model.context_length, "token")}`].filter(Boolean).join(", "))),
    model.aliases.length > 0 && el("p.dim", `also called ${model.aliases.join(", ")}`)));
}

function drawCurve(points, steps) {
  const make = (name) => document.createElementNS("http://www.w3.org/2000/svg", name);
  const svg = make("svg"), line = make("polyline"), top = Math.max(...points.map(([, loss]) => loss)) || 1;
  const last = Math.max(steps, points.at(-1)[0]);
  const attributes = { viewBox: "0 -2 100 104", preserveAspectRatio: "none", role: "img", "aria-label": "The loss by step" };
  for (const [name, value] of Object.entries(attributes)) svg.setAttribute(name, value);
  line.setAttribute("points", points.map(([step, loss]) => `${(100 * step) / last},${100 - (100 * loss) / top}`).join(" "));
  svg.append(line);
  return svg;
}

function drawJob(job) {
  const losses = job.curve.length > 1 ? `loss ${job.curve[0][1].toFixed(2)} to ${job.curve.at(-1)[1].toFixed(2)}` : "";
  const said = job.served ? `served as ${job.model}:${job.name}` : job.message;
  return el("div",
    el("div.row", el("h3", job.name), tag(job.state), el("span.dim.end", job.steps ? `step ${job.step} of ${job.steps}` : "")),
    el("p.dim", [job.nodes.slice(0, 4).join(", "), losses, said].filter(Boolean).join("; ")),
    losses && drawCurve(job.curve, job.steps));
}

function drawStep(step) {
  const failed = step.result && step.result !== "done";
  return el("div.step", el("span", tag(step.action), " ", failed && tag(step.result)), el("code", step.subject),
    el("span", step.where), el("span.dim", step.reason, failed && step.message && `: ${step.message}`,
      (step.changes || []).map((text) => el("p.warn", text))));
}

const drawChange = (change) => el("div.row", el("code", change.subject), el("span", change.text));

function drawApply(apply) {
  const head = el("div.row", tag(apply.outcome), short(apply.revision), el("span", apply.subject),
    el("span.dim", apply.author), el("span.dim.end", `${apply.command}, ${count(apply.step_count, "step")}, ${when(apply.began)}`));
  const more = apply.step_count > apply.steps.length && el("p.dim", `All are in: llmgw history ${apply.id}`);
  return folded(`apply ${apply.id}`, head, () => [apply.steps.map(drawStep), more]);
}

function drawVerdict({ health }) {
  if (views) return el("span.tag.warn", `plan: ${count(views.before.step_count, "step")}`,
    views.before.changes.length > 0 && `, ${count(views.before.changes.length, "change")} to the settings`);
  if (performance.now() > state.currentUntil) return [tag("unknown"), el("span.dim", `as of ${when(health.as_of)} it was ${health.level}`)];
  const words = health.level === "healthy" ? el("span.tag.good", health.summary) : [tag(health.level), el("span", health.summary)];
  return [words, el("span.dim", `as of ${when(health.as_of)}`)];
}

function drawHead(fleet) {
  const { applied, attempted, fetched, pause } = fleet, commit = fleet.commit;
  const troubles = { "fetch failed": fetched?.error, rejected: fetched?.rejected, "awaiting approval": fetched?.held, blocked: fetched?.standstill };
  const newest = fetched?.revision, isNewest = (known) => !views && known?.revision === newest && !fetched?.error && el("span.dim", ", the newest");
  const gpus = fleet.nodes.flatMap((node) => node.cards).length;
  document.title = `${fleet.cluster} - llmgw`;
  drawLines([
    el("div.row", el("h1", fleet.cluster), drawVerdict(fleet), el("span.dim.end",
      `${count(fleet.nodes.length, "node")}, ${count(gpus, "GPU")}`, views && `, as of ${when(fleet.taken_at)}`)),
    views && commit && el("p", el("span.dim", "plan for "), short(commit.sha), " ", commit.subject, commit.dirty && " with uncommitted changes"),
    applied && el("p", el("span.dim", "applied "), short(applied.revision), " ", applied.subject, el("span.dim", ` ${when(applied.at)}`),
      isNewest(applied)),
    !views && attempted && attempted.revision !== applied?.revision
      && el("p", el("span.dim", "applying "), short(attempted.revision), " ", attempted.subject, isNewest(attempted)),
    !views && newest && newest !== attempted?.revision && el("p", el("span.dim", "newest "), short(newest)),
    ...Object.entries(troubles).map(([name, text]) => text && el("p.said", el("span.tag.bad", `${name} `), text)),
    !views && !pause && !fleet.held_by && el("p.dim", "No controller holds the fleet."),
  ]);
}

function drawLines(lines) {
  const fingerprint = lines.map((line) => line?.textContent).join();
  if (state.drawn.head !== fingerprint) redraw("head", lines);
  state.drawn.head = fingerprint;
}

function draw() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (...texts) => words.every((word) => texts.flat().join(" ").toLowerCase().includes(word));
  if (state.fleet) drawFleet(state.fleet, matches);
  if (!state.activity) return;
  if (forUser) drawForUser(matches);
  drawConnect();
  drawUsage(matches, forUser ? ["model"] : ["team", "key", "model"]);
}

function drawFleet(fleet, matches) {
  fleet.order ??= new Map(fleet.models.map((model, at) => [model.name, at]));
  const filter = FILTERS[state.filter], urgent = FILTERS["Needs attention"];
  const pick = (items, kind, texts) => items.filter((item) => filter[kind]?.(item) && matches(texts(item)))
    .sort((one, other) => (items.length > PAGE_SIZE) * (!!urgent[kind](other) - !!urgent[kind](one)));
  const title = (name, found, all) => all.length && [name, found.length < all.length ? `${found.length} of ${all.length}` : ""];
  const nodes = pick(fleet.nodes, "node", (node) => [node.name, node.state, node.slurm?.phase, ...node.cards.map((gpu) => gpu.class),
    ...workloads(node).map((part) => part.name), ...Object.entries(node.labels).map((label) => label.join("="))]);
  const models = pick(fleet.models, "model", (model) => [model.name, ...model.aliases, model.health, ...model.replicas.map((replica) => replica.where)]);
  const jobs = pick(fleet.jobs, "job", (job) => [job.name, job.state, job.model, ...job.nodes]);
  const planned = views ? views.before : fleet, steps = planned.steps.filter((step) => matches(Object.values(step)));
  const legend = [["model", "model"], ["job", "training job"], ["foreign", "other process"], ["slurm", "Slurm"]];
  drawHead(fleet);
  section("nodes", title("Nodes", nodes, fleet.nodes), nodes.map(withLoad), "div.tiles", drawNode,
    el("span.row.end", legend.map(([kind, name]) => el(`span.key.${kind}`, name))));
  section("warnings", planned.warnings.length && ["Warnings", ""], planned.warnings, "div.list", (text) => el("p.warn", text));
  section("models", filter.model && title("Models", models, fleet.models), models, "div.list", drawModel);
  section("jobs", filter.job && title("Jobs", jobs, fleet.jobs), jobs, "div.list", drawJob);
  section("changes", planned.changes.length && ["Changes that start nothing", ""], planned.changes, "div.list", drawChange);
  section("steps", title(views ? "Plan" : "Steps to take", steps, { length: planned.step_count }), steps, "div.list", drawStep);
  section("history", fleet.history?.length && ["History", ""], fleet.history || [], "div.list", drawApply);
}

function choice(id, key, names, chosen) {
  const buttons = names.map((name) => el("button", name[0].toUpperCase() + name.slice(1)));
  const press = () => buttons.forEach((button, at) => button.setAttribute("aria-pressed", names[at] === state[key]));
  buttons.forEach((button, at) => (button.onclick = () => ((state[key] = names[at]), press(), chosen())));
  byId(id).replaceChildren(...buttons);
  byId(id).hidden = false;
  press();
}

// It fills `state[part]`. The header's verdict is that of the part that the page is about.
async function poll(part, file, isMain) {
  try {
    if (!document.hidden || !state[part]) {
      const address = new URL(file, location.origin + location.pathname);
      const response = await fetch(address, { cache: "no-store", signal: AbortSignal.timeout(30000) });
      if (!response.ok) throw new Error(`it answers ${response.status}`, { cause: response.status });
      state[part] = await response.json();
      if (isMain) (state.currentUntil = performance.now() + CURRENT_FOR), (byId("trouble").hidden = true);
      draw();
    }
  } catch (error) {
    const since = state.fleet ? ` This is the fleet as of ${when(state.fleet.taken_at)}.` : "";
    if (isMain) {
      const trouble = error.cause === 401 ? "no longer accepts this API key" : `cannot be reached (${error.message})`;
      byId("trouble").textContent = `The gateway ${trouble}.${since}`;
      byId("trouble").hidden = false;
      state.currentUntil = 0;
    } else if (state[part]) state[part].gpus = {}; // an old load would pass for the present one
    draw();
  }
  setTimeout(poll, POLL_EVERY, part, file, isMain);
}

const show = () => ((state.fleet = views[state.view]), draw());
byId("search").oninput = draw;
if (forUser) {
  byId("search").placeholder = "Search models";
  poll("activity", "key.json", true);
} else {
  choice("filters", "filter", Object.keys(FILTERS), draw);
  if (views) {
    choice("views", "view", ["before", "after"], show);
    show();
  } else {
    setInterval(() => state.fleet && drawHead(state.fleet), POLL_EVERY); // a poll may hang
    poll("fleet", "fleet.json", true);
    poll("activity", "activity.json", false);
  }
}
