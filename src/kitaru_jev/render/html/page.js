// The URL fragment determines what is displayed. Recorded text is only ever inserted as text nodes.
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const DEFAULT_SET = "All sessions";
const PAGE_SIZE = 100;
const FILTERS = {
  "question-filter": ["Any question", (item) => item.question],
  outcome: ["Any outcome", (item) => formatStatuses(item)],
  label: ["Any label", (item) => item.label || "unlabelled"],
};
const narrowScreen = matchMedia("(max-width: 800px)");

const sessions = data.sessions.map(([run, id, name], number) => ({ run, id, name, number, cases: [] }));
const cases = data.cases.map(([sessionIndex, questionIndex, status, answer, label, explanation, locations, partner, finding]) => {
  const [session, [question, instructions]] = [sessions[sessionIndex], data.questions[questionIndex]];
  const item = { session, question, instructions, status, answer, label, explanation, locations, partner, finding };
  session.cases.push(item);
  return item;
});
const sets = new Map(data.sets);
// A set also counts its test-split cases, which are not in `cases`.
const getSetCases = (title) => (sets.get(title) ?? []).map((index) => cases[index]).filter(Boolean);
const view = { visibleCases: [], openCase: undefined, listFragment: undefined, overviewFocus: null, overviewScroll: 0 };

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

const createNotice = (text) => createElement("p", { className: "notice" }, text);
const createOutcome = (item, text) => createElement("span", { className: `outcome ${item.status}` }, text);
const formatNumber = (number) => number.toLocaleString("en");
const parseFragment = () => new URLSearchParams(location.hash.slice(1));

function buildFragment(changes) {
  const entries = Object.entries({ ...Object.fromEntries(parseFragment()), ...changes });
  return `#${new URLSearchParams(entries.filter(([, value]) => value))}`;
}

const buildCaseFragment = (item) => buildFragment({ session: item.session.id, question: item.question, finding: item.finding });
const buildListFragment = (changes) => buildFragment({ set: parseFragment().get("set") ?? DEFAULT_SET, session: "", question: "", finding: "", ...changes });
// A pair's fragment names its later session.
const buildPairFragment = (item) => buildCaseFragment(getSides(item).findLast(Boolean));

// Returns [item] in a report. In a comparison it returns [before, after], either of which may be undefined.
function getSides(item) {
  if (!item.session.run) return [item];
  return item.session.run === "before" ? [item, cases[item.partner]] : [cases[item.partner], item];
}

const formatStatuses = (item) => getSides(item).map((side) => side?.status ?? "absent").join(" → ");
const getEntries = (session) => (session.entries ??= JSON.parse(getElement(`transcript-${session.number}`)?.textContent ?? "null"));

function getTranscriptText(session) {
  return (getEntries(session) ?? []).map(([, title, segments]) => `${title} ${segments.map(([text]) => text).join("")}`).join("\n");
}

function getSearchTexts({ session, explanation, answer, locations }) {
  session.searchText ??= [session.name, session.id, getTranscriptText(session)].join("\n").toLowerCase();
  return [session.searchText, [explanation, answer, ...locations.map(([quote]) => quote)].join("\n").toLowerCase()];
}

function hasAllWords(item, words) {
  const texts = getSides(item).filter(Boolean).flatMap(getSearchTexts);
  return words.every((word) => texts.some((text) => text.includes(word)));
}

// Updates the filter controls from `params`, and returns the `setCases` that match.
function applyFilters(setCases, params) {
  let filteredCases = setCases;
  for (const [id, [placeholder, getValue]] of Object.entries(FILTERS)) {
    const values = [...new Set(setCases.map(getValue))];
    const selectedValue = params.get(id) ?? "";
    getElement(id).replaceChildren(new Option(placeholder, ""), ...values.map((value) => new Option(value, value)));
    Object.assign(getElement(id), { value: selectedValue, hidden: values.length < 2 && !selectedValue });
    if (selectedValue) filteredCases = filteredCases.filter((item) => getValue(item) === selectedValue);
  }
  const query = params.get("search") ?? "";
  if (getElement("search").value !== query) getElement("search").value = query;
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return words.length ? filteredCases.filter((item) => hasAllWords(item, words)) : filteredCases;
}

function createRow(item) {
  const summary = [item.question, item.answer, item.label && `labelled ${item.label}`].filter(Boolean).join(" · ");
  item.row = createElement(
    "a",
    { className: "case", href: buildCaseFragment(item) },
    createElement("b", {}, item.session.name),
    createElement("small", {}, createOutcome(item, formatStatuses(item)), ` ${summary}`),
    item.locations.length && createElement("q", {}, item.locations[0][0]),
  );
  return item.row;
}

function renderList(startIndex) {
  const createPageButton = (text, index) => {
    const onclick = () => {
      renderList(index);
      view.visibleCases[index].row.focus();
    };
    return createElement("button", { onclick }, text);
  };
  const endIndex = startIndex + PAGE_SIZE;
  const remainingCount = view.visibleCases.length - endIndex;
  getElement("list").replaceChildren(
    startIndex ? createPageButton(`Previous ${PAGE_SIZE}`, startIndex - PAGE_SIZE) : "",
    ...view.visibleCases.slice(startIndex, endIndex).map(createRow),
    remainingCount > 0 ? createPageButton(`Next ${Math.min(remainingCount, PAGE_SIZE)} of ${formatNumber(remainingCount)} more`, endIndex) : "",
  );
  getElement("list").scrollTop = 0;
}

function createSegment([text, questions, foldedLength], question) {
  const segment = createElement(questions.includes(question) ? "mark" : "span", {}, text);
  if (!foldedLength) return segment;
  if (!text) return createElement("small", {}, ` [${formatNumber(foldedLength)} characters are omitted from this page] `);
  const onclick = ({ target }) => {
    target.replaceWith(Object.assign(segment, { tabIndex: -1 }));
    segment.focus({ preventScroll: true });
  };
  return createElement("button", { onclick }, `Show ${formatNumber(foldedLength)} more characters`);
}

function createTranscript({ session, question }) {
  const transcript = createElement("div", { className: "transcript", tabIndex: 0, role: "region", ariaLabel: "Transcript" });
  for (const [role, title, segments] of getEntries(session) ?? []) {
    const text = createElement("div", {}, ...segments.map((segment) => createSegment(segment, question)));
    transcript.append(createElement("div", { className: `entry ${role}` }, createElement("h3", {}, title), text));
  }
  if (!getEntries(session)) transcript.append(createNotice(data.notices[session.number] ?? data.defaultNotice));
  return transcript;
}

function createVerdictLink(item, openCase) {
  const properties = { href: buildPairFragment(item), ariaCurrent: item === openCase ? "true" : null };
  return createElement("a", properties, `${item.question} `, createOutcome(item, item.status), " ", createElement("small", {}, item.answer));
}

function createPane(item) {
  if (!item) return createElement("article", {}, createElement("header", { className: "muted" }, "This run has no such session."));
  const { session } = item;
  const transcript = createTranscript(item);
  // A session may have hundreds of findings, so list only the open finding's verdicts, or else the rejections.
  const isRelated = (other) => !other.finding || (item.finding ? other.finding === item.finding : other.status === "failed");
  const dashboardUrl = data.dashboardUrl && `${data.dashboardUrl}/sessions/${encodeURIComponent(session.id)}`;
  const locations = item.locations.map(([quote, p]) => createElement("p", {}, createElement("q", {}, quote), createElement("small", {}, ` p=${p}`)));
  const header = createElement(
    "header",
    {},
    createElement("h2", {}, session.run && createElement("small", {}, `${session.run} `), createElement("b", {}, session.name)),
    createElement(
      "small",
      {},
      createElement("a", { href: buildPairFragment(item), title: "A link to this session" }, session.id),
      dashboardUrl && " · ",
      dashboardUrl && createElement("a", { href: dashboardUrl, target: "_blank" }, "Open in Kitaru"),
    ),
    createElement("div", { className: "verdicts" }, ...session.cases.filter(isRelated).map((other) => createVerdictLink(other, item))),
    createElement("p", {}, item.instructions, item.label && createElement("b", {}, ` Labelled ${item.label}.`)),
    createElement(
      "details",
      { open: !transcript.querySelector("mark") && (locations.length > 0 || !item.answer || !getEntries(session)) },
      createElement("summary", {}, locations.length ? "Likely locations, and the explanation" : "Explanation"),
      ...locations,
      createElement("p", { className: "muted" }, item.explanation),
    ),
  );
  return createElement("article", {}, header, transcript);
}

function renderDetail(item, isSessionRequested) {
  const detail = getElement("detail");
  const fallback = isSessionRequested ? [createNotice("This page has no such session.")] : [];
  detail.replaceChildren(...(item ? getSides(item).map(createPane) : fallback));
  const [before, after] = item ? getSides(item).map((side) => side?.session) : [];
  if (after && before?.id === after.id && getEntries(after) && getTranscriptText(before) === getTranscriptText(after)) {
    detail.lastChild.firstChild.append(createNotice("Both sides show the same recording."));
  }
  for (const transcript of detail.querySelectorAll(".transcript")) {
    // In a comparison, the side without a mark scrolls to its answer.
    const target = transcript.querySelector("mark") ?? (item.session.run && transcript.querySelector(".answer"));
    if (target) transcript.scrollTop = target.offsetTop - transcript.clientHeight / 3;
  }
  for (const link of detail.querySelectorAll("[aria-current]")) link.parentNode.scrollLeft = link.offsetLeft;
  detail.scrollTop = 0;
}

function findRequestedCase(params) {
  if (!params.has("session")) return narrowScreen.matches ? undefined : view.visibleCases[0];
  const isMatch = (item) =>
    item.session.id === params.get("session") && ["question", "finding"].every((key) => item[key] === (params.get(key) ?? item[key]));
  return view.visibleCases.find(isMatch) ?? getSetCases(DEFAULT_SET).find(isMatch) ?? cases.find(isMatch);
}

function renderExplorer(params) {
  const title = params.get("set") ?? DEFAULT_SET;
  if (view.listFragment !== buildListFragment()) {
    const setCases = getSetCases(title);
    const hiddenCount = sets.get(title)?.length - setCases.length;
    Object.assign(view, { visibleCases: applyFilters(setCases, params), listFragment: buildListFragment() });
    const prefix = view.visibleCases.length < setCases.length ? `${formatNumber(view.visibleCases.length)} of ` : "";
    const summary = `${prefix}${formatNumber(setCases.length)} ${setCases.length === 1 ? "case" : "cases"}, worst first`;
    getElement("case-count").textContent = sets.has(title) ? summary : "This page has no such set of sessions.";
    if (hiddenCount) getElement("case-count").append(`, and ${formatNumber(hiddenCount)} hidden in the test split`);
    getElement("title").textContent = title;
    getElement("list-link").href = view.listFragment;
    renderList(0);
  }
  const wasDetailFocused = getElement("detail").contains(document.activeElement);
  const previousCase = view.openCase;
  view.openCase = findRequestedCase(params);
  getElement("explorer").classList.toggle("open", params.has("session"));
  const index = view.visibleCases.indexOf(view.openCase);
  if (index >= 0 && !view.openCase.row?.isConnected) renderList(index - (index % PAGE_SIZE));
  if (previousCase?.row) previousCase.row.ariaCurrent = null;
  if (index >= 0) view.openCase.row.ariaCurrent = "true";
  (view.openCase ?? previousCase)?.row?.scrollIntoView({ block: "nearest" });
  renderDetail(view.openCase, params.has("session"));
  if (wasDetailFocused) getElement("detail").querySelector("[aria-current]")?.focus();
}

function renderRoute() {
  const params = parseFragment();
  const isExplorer = params.has("set") || params.has("session");
  const isViewChanging = isExplorer === getElement("explorer").hidden;
  if (isViewChanging && isExplorer) Object.assign(view, { overviewFocus: document.activeElement, overviewScroll: scrollY });
  getElement("overview").hidden = isExplorer;
  getElement("explorer").hidden = !isExplorer;
  if (isExplorer) renderExplorer(params);
  if (!isViewChanging) return;
  (isExplorer ? getElement("title") : view.overviewFocus)?.focus({ preventScroll: true });
  scrollTo(0, isExplorer ? 0 : view.overviewScroll);
}

// Filtering and j/k add no history entry, so that Back returns to the previous view.
function replaceFragment(fragment) {
  history.replaceState(null, "", fragment);
  renderRoute();
}

function moveSelection(offset) {
  const nextCase = view.visibleCases[view.visibleCases.indexOf(view.openCase) + offset];
  if (!nextCase) return;
  replaceFragment(buildCaseFragment(nextCase));
  nextCase.row.focus();
}

addEventListener("keydown", (event) => {
  const isExplorer = !getElement("explorer").hidden;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches("input, select")) {
    if (event.key !== "Enter" || event.target !== getElement("search")) return;
    view.visibleCases[0]?.row.focus();
  } else if (event.key === "/") {
    if (!isExplorer) location.hash = buildListFragment();
    renderRoute();
    getElement("search").focus();
  } else if (!isExplorer) return;
  else if (event.key === "j" || event.key === "k") moveSelection(event.key === "j" ? 1 : -1);
  else if (event.key === "Escape") location.hash = narrowScreen.matches && view.openCase ? buildListFragment() : "";
  else return;
  event.preventDefault();
});
getElement("filters").addEventListener("input", ({ target }) => replaceFragment(buildListFragment({ [target.id]: target.value })));
addEventListener("hashchange", renderRoute);
narrowScreen.addEventListener("change", renderRoute);
history.scrollRestoration = "manual";
renderRoute();
