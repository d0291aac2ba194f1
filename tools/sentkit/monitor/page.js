// The report's charts. Labels and topics are untrusted: they enter the document only as text nodes, never as markup.
"use strict";

const LINE_COLOR = "#1d2430";
const REMAINDER_COLOR = "#c9d1dc";
// A fraction of fewer posts than this is unreliable, so its marker is smaller.
const MIN_RELIABLE_POSTS = 5;
// In pixels. The margins equal those of #zoom in the style sheet.
const MARGIN = { left: 60, right: 20, top: 30, bottom: 30 };
const SMALL_PLOT_HEIGHT = 120;
const LARGE_PLOT_HEIGHT = 220;
const PLOT_GAP = 50;
const SHARE_TICKS = [0, 25, 50, 75, 100];

const getElement = (id) => document.getElementById(id);
const clampValue = (value, min, max) => Math.min(Math.max(value, min), max);
const formatCount = (count) => count.toLocaleString("en");
const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const formatScore = (score) => String(Number(score.toPrecision(4)));

const report = JSON.parse(getElement("report").textContent);
const hasPolarity = report.negative !== null;
const [isSet, isScore] = [report.task === "multilabel", report.task === "regression"];
// Replace each "{name}" in the message `key` with that property of `values`.
const formatMessage = (key, values = {}) => report.messages[key].replace(/\{(\w+)\}/g, (_, name) => values[name]);

// A series reads its value from the counts of a period or a topic. A line's value is a fraction or a score.
const createCountSeries = (series, getValue) => ({ ...series, getValue, formatValue: formatCount, emptyText: "0" });
const createLineSeries = (series, getValue, formatValue) => ({ ...series, getValue, formatValue, emptyText: formatMessage("no_posts") });
const nameSeries = (key, color) => ({ name: formatMessage(key), color });
const polaritySeries = hasPolarity
  ? [
      createCountSeries(nameSeries("negative", report.negative_color), ({ negative }) => negative),
      createCountSeries(nameSeries("others", REMAINDER_COLOR), ({ posts, negative }) => posts - negative),
    ]
  : [createCountSeries(nameSeries("posts", REMAINDER_COLOR), ({ posts }) => posts)];
const shareSeries = hasPolarity
  ? [createLineSeries(nameSeries("negative_share", LINE_COLOR), ({ posts, negative }) => negative / posts, formatPercent)]
  : [];
const scoreSeries = createLineSeries(nameSeries("mean_score", LINE_COLOR), ({ mean_score }) => mean_score, formatScore);
const labelShareSeries = report.labels.map((series, index) =>
  createLineSeries(series, ({ labels, posts }) => labels[index] / posts, formatPercent),
);
// Labels of a set overlap, so they cannot be stacked, and are lines instead.
const barSeries =
  isSet || isScore
    ? polaritySeries
    : report.labels.map((series, index) => createCountSeries(series, ({ labels }) => labels[index]));
const lineSeries = isScore ? [scoreSeries] : [...(isSet ? labelShareSeries : []), ...shareSeries];
const allSeries = [...barSeries, ...lineSeries];
const linePlotHeight = isSet || isScore ? LARGE_PLOT_HEIGHT : SMALL_PLOT_HEIGHT;
const scoreCutoff = report.score_cutoff;

// Period starts are local times. They are parsed as UTC, so that the browser's time zone has no effect.
const parseStart = ([start]) => Date.parse(`${start}Z`);
const firstStart = parseStart(report.timelines[0][0]);
const getPeriodIndex = (period) => (parseStart(period) - firstStart) / (1000 * report.period_seconds);
const periodCount = getPeriodIndex(report.timelines[0].at(-1)) + 1;
const allTables = [...getElement("tables").children];

// `periods` has the selected topic's counts by period index, with holes. The zoom range is [start, end).
const view = { periods: [], start: 0, end: periodCount, hiddenSeries: new Set() };
const isVisible = (series) => !view.hiddenSeries.has(series);

function formatPeriod(index) {
  const time = new Date(firstStart + 1000 * report.period_seconds * index).toISOString();
  const [YYYY, MM, DD] = time.slice(0, 10).split("-");
  const date = formatMessage("date", { YYYY, MM, DD, M: Number(MM), D: Number(DD) });
  return report.by === "day" ? date : `${date} ${time.slice(11, 16)}`;
}

function formatEntry(series, counts) {
  const value = counts ? series.getValue(counts) : null;
  return [series, value === null ? series.emptyText : series.formatValue(value)];
}

function createHtml(tag, className, children = [], style = {}) {
  const element = Object.assign(document.createElement(tag), { className });
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

function createSvg(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

const createSwatch = (color) => createHtml("span", "swatch", [], { background: color });

// Each of `rows` is a series and its formatted value.
function showTooltip(event, title, rows) {
  const tooltip = getElement("tooltip");
  const createRow = ([{ name, color }, value]) =>
    createHtml("div", "row", [createSwatch(color), createHtml("span", "name", [name]), createHtml("span", "value", [value])]);
  tooltip.replaceChildren(createHtml("div", "title", [title]), ...rows.map(createRow));
  tooltip.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  const fitPosition = (pointer, size, limit) => Math.max(0, pointer + 16 + size < limit ? pointer + 16 : pointer - 16 - size);
  const x = fitPosition(event.clientX, tooltip.offsetWidth, clientWidth);
  const y = fitPosition(event.clientY, tooltip.offsetHeight, clientHeight);
  tooltip.style.translate = `${x}px ${y}px`;
}

function addTooltip(element, handlePointer) {
  // A touch has no hover. Its click follows its pointerleave, so its tooltip stays until the next touch or scroll.
  for (const type of ["pointermove", "click"]) element.addEventListener(type, handlePointer);
  element.addEventListener("pointerleave", hideTooltip);
}

function hideTooltip() {
  getElement("tooltip").hidden = true;
  getElement("crosshair")?.setAttribute("d", "");
}

// Return about `count` ticks that span [min, max], at a step of 1, 2 or 5 times a power of ten and at least `minStep`.
function computeTicks(min, max, count, minStep) {
  const idealStep = Math.max(minStep, (max - min) / count);
  const magnitude = 10 ** Math.floor(Math.log10(idealStep));
  const step = [1, 2, 5, 10].map((factor) => factor * magnitude).find((candidate) => candidate >= idealStep);
  const first = Math.floor(min / step);
  return Array.from({ length: Math.max(1, Math.ceil(max / step) - first) + 1 }, (_, index) => (first + index) * step);
}

// Unlike Math.min(...values), this has no limit on the number of values.
const computeRange = (values) => values.reduce(([min, max], value) => [Math.min(min, value), Math.max(max, value)], [Infinity, -Infinity]);

function computeScoreTicks(scores) {
  const [min, max] = computeRange([...scores, scoreCutoff ?? report.mean_score ?? 0]);
  return computeTicks(min, max, 5, Math.max(Math.abs(min), Math.abs(max)) / 500 || 1);
}

function computeLayout() {
  const { width, height } = getElement("timeline").getBoundingClientRect();
  const right = Math.max(width - MARGIN.right, MARGIN.left + 1);
  const periodWidth = (right - MARGIN.left) / (view.end - view.start);
  const getX = (index) => MARGIN.left + (index - view.start + 0.5) * periodWidth;
  return { width, right, bottom: height - MARGIN.bottom, periodWidth, getX };
}

// Draw a y axis with its gridlines, and return its scale.
function drawValueAxis(layout, { title, top, bottom, ticks, formatTick }) {
  const getY = (value) => bottom - ((bottom - top) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
  getElement("timeline").append(
    createSvg("text", { x: MARGIN.left - 8, y: top - 16, "text-anchor": "end" }, title),
    ...ticks.flatMap((tick) => [
      createSvg("path", { class: "gridline", d: `M${MARGIN.left},${getY(tick)}H${layout.right}` }),
      createSvg("text", { class: "y-tick", x: MARGIN.left - 8, y: getY(tick) + 4, "text-anchor": "end" }, formatTick(tick)),
    ]),
  );
  return getY;
}

function drawTimeAxis(layout) {
  // A Chinese character is as wide as two digits.
  const labelWidth = 7 * formatPeriod(0).replace(/[^ -~]/g, "00").length;
  const step = Math.ceil((labelWidth + 20) / layout.periodWidth);
  for (let index = view.start; index < view.end; index += step) {
    const x = layout.getX(index);
    if (x + labelWidth / 2 > layout.width) break;
    getElement("timeline").append(
      createSvg("path", { class: "gridline", d: `M${x},${layout.bottom}v5` }),
      createSvg("text", { class: "x-tick", x, y: layout.bottom + 19, "text-anchor": "middle" }, formatPeriod(index)),
    );
  }
}

// One path for each series, since an element for each bar is too slow for 19,200 hours.
function drawBars(layout, indices, top) {
  const visibleSeries = barSeries.filter(isVisible);
  const stacks = indices.map((index) => {
    let total = 0;
    return visibleSeries.map((series) => (total += series.getValue(view.periods[index])));
  });
  const ticks = computeTicks(0, stacks.reduce((max, stack) => Math.max(max, stack.at(-1) ?? 0), 0), isSet || isScore ? 3 : 5, 1);
  const getY = drawValueAxis(layout, { title: formatMessage("posts"), top, bottom: layout.bottom, ticks, formatTick: formatCount });
  // Bars are at least 1 px wide, and then overlap. Each rises from the axis and the lower series are painted last,
  // so that a neighbour cannot cover a spike of negative posts.
  const width = clampValue(0.8 * layout.periodWidth, 1, 80);
  const paths = visibleSeries.map((series, level) => {
    const bars = indices.map((index, position) => {
      const x = (layout.getX(index) - width / 2).toFixed(2);
      return `M${x},${layout.bottom}V${getY(stacks[position][level]).toFixed(1)}h${width.toFixed(2)}V${layout.bottom}z`;
    });
    return createSvg("path", { class: "bars", fill: series.color, d: bars.join("") });
  });
  getElement("timeline").append(...paths.reverse());
}

function drawLines(layout, indices) {
  const visibleSeries = lineSeries.filter(isVisible);
  const getValue = (series, index) => (isScore ? 1 : 100) * series.getValue(view.periods[index]);
  // A period has no mean score if an earlier release, which gave labels, classified all its posts.
  const lineIndices = isScore ? indices.filter((index) => view.periods[index].mean_score !== null) : indices;
  const values = visibleSeries.flatMap((series) => lineIndices.map((index) => getValue(series, index)));
  const axis = isScore
    ? { title: formatMessage("score"), ticks: computeScoreTicks(values), formatTick: formatScore }
    : { title: formatMessage(isSet ? "share" : "negative"), ticks: SHARE_TICKS, formatTick: (tick) => `${tick}%` };
  const getY = drawValueAxis(layout, { ...axis, top: MARGIN.top, bottom: MARGIN.top + linePlotHeight });
  if (isScore && scoreCutoff !== null) {
    getElement("timeline").append(createSvg("path", { class: "cutoff", d: `M${MARGIN.left},${getY(scoreCutoff)}H${layout.right}` }));
  }
  for (const series of visibleSeries) drawLine(layout, lineIndices, series.color, (index) => getY(getValue(series, index)));
}

function drawLine(layout, indices, color, getPeriodY) {
  const formatPoint = (index) => `${layout.getX(index).toFixed(2)},${getPeriodY(index).toFixed(1)}`;
  const createStroke = (className, width, commands) =>
    createSvg("path", { class: className, stroke: color, "stroke-width": width, d: commands.join("") });
  // A period without posts breaks the line. A marker is a zero-length segment with round caps.
  const segments = indices.map((index, position) => (indices[position - 1] === index - 1 ? "L" : "M") + formatPoint(index));
  const listMarkers = (isReliable) =>
    indices
      .filter((index) => view.periods[index].posts >= MIN_RELIABLE_POSTS === isReliable)
      .map((index) => `M${formatPoint(index)}h0`);
  const isDense = layout.periodWidth < 3;
  getElement("timeline").append(
    createStroke("line", isDense ? 0.5 : 1.5, segments),
    createStroke("markers", isDense ? 3 : 5, listMarkers(true)),
    createStroke("markers", isDense ? 1.5 : 2.5, listMarkers(false)),
  );
}

function drawTimeline() {
  const layout = computeLayout();
  const indices = Array.from({ length: view.end - view.start }, (_, offset) => view.start + offset).filter(
    (index) => view.periods[index],
  );
  getElement("timeline").replaceChildren();
  drawBars(layout, indices, MARGIN.top + (lineSeries.length ? linePlotHeight + PLOT_GAP : 0));
  if (lineSeries.length) drawLines(layout, indices);
  drawTimeAxis(layout);
  getElement("timeline").append(createSvg("path", { id: "crosshair" }));
}

function showPeriodTooltip(event) {
  const layout = computeLayout();
  const x = event.clientX - getElement("timeline").getBoundingClientRect().left;
  const index = view.start + Math.floor((x - MARGIN.left) / layout.periodWidth);
  if (index < view.start || index >= view.end) return hideTooltip();
  getElement("crosshair").setAttribute("d", `M${layout.getX(index)},${MARGIN.top}V${layout.bottom}`);
  showTooltip(event, formatPeriod(index), allSeries.filter(isVisible).map((series) => formatEntry(series, view.periods[index])));
}

// Show the view at `viewIndex`, which is 0 for all posts, in the timeline, the label shares and the tables.
function selectView(viewIndex) {
  getElement("topic").value = viewIndex;
  view.periods = [];
  for (const period of report.timelines[viewIndex]) {
    const [, posts, negative, mean_score, ...labels] = period;
    view.periods[getPeriodIndex(period)] = { posts, negative, mean_score, labels };
  }
  drawTimeline();
  if (isSet) drawLabelShares();
  getElement("tables").replaceChildren(...(viewIndex ? [getElement(`tables-${viewIndex}`).content.cloneNode(true)] : allTables));
  for (const row of document.querySelectorAll("[data-view-index]")) {
    row.setAttribute("aria-pressed", Number(row.dataset.viewIndex) === viewIndex);
  }
}

// Make `row` toggle the view at `viewIndex`.
function addViewToggle(row, viewIndex) {
  const toggleView = () => selectView(Number(getElement("topic").value) === viewIndex ? 0 : viewIndex);
  row.setAttribute("role", "button");
  row.tabIndex = 0;
  row.dataset.viewIndex = viewIndex;
  row.addEventListener("click", toggleView);
  row.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    toggleView();
  });
}

function createLegendButton(series) {
  const button = createHtml("button", "", [createSwatch(series.color), createHtml("span", "name", [series.name])]);
  button.setAttribute("aria-pressed", true);
  button.addEventListener("click", () => {
    if (!view.hiddenSeries.delete(series)) view.hiddenSeries.add(series);
    button.setAttribute("aria-pressed", isVisible(series));
    drawTimeline();
  });
  return button;
}

function setZoom(start, end) {
  Object.assign(view, { start, end });
  Object.assign(getElement("zoom-window").style, {
    left: `${(100 * start) / periodCount}%`,
    width: `${(100 * (end - start)) / periodCount}%`,
  });
  for (const [id, index] of [["zoom-start", start], ["zoom-end", end - 1]]) {
    Object.assign(getElement(id), { ariaValueMax: periodCount - 1, ariaValueNow: index, ariaValueText: formatPeriod(index) });
  }
  getElement("zoom-range").textContent = formatMessage("range", { start: formatPeriod(start), end: formatPeriod(end - 1) });
  drawTimeline();
}

// Move the part `id` of the zoom slider by `offset` periods, from the range [start, end).
function moveZoom(id, { start, end }, offset) {
  if (id === "zoom-start") return setZoom(clampValue(start + offset, 0, end - 1), end);
  if (id === "zoom-end") return setZoom(start, clampValue(end + offset, start + 1, periodCount));
  const shift = clampValue(offset, -start, periodCount - end);
  setZoom(start + shift, end + shift);
}

// Dragging a handle resizes the range, dragging the range pans it, and dragging on the track selects a new one.
function startZoomDrag(downEvent) {
  if (downEvent.button !== 0) return;
  const slider = getElement("zoom");
  const { left, width } = slider.getBoundingClientRect();
  const getPosition = (event) => ((event.clientX - left) / width) * periodCount;
  const initialRange = { start: view.start, end: view.end };
  const { id } = downEvent.target;
  const isSelection = id === "zoom" || (id === "zoom-window" && view.end - view.start === periodCount);
  slider.setPointerCapture(downEvent.pointerId);
  slider.onlostpointercapture = () => (slider.onpointermove = null);
  slider.onpointermove = (event) => {
    const positions = [downEvent, event].map(getPosition);
    if (!isSelection) return moveZoom(id, initialRange, Math.round(positions[1] - positions[0]));
    if (Math.abs(event.clientX - downEvent.clientX) < 3) return;
    const indices = positions.map((position) => clampValue(Math.floor(position), 0, periodCount - 1));
    setZoom(Math.min(...indices), Math.max(...indices) + 1);
  };
}

function handleZoomKey(event) {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!direction) return;
  event.preventDefault();
  moveZoom(event.target.id, view, direction * Math.ceil((view.end - view.start) / 50));
}

const createBar = (color, fraction) => createHtml("span", "bar", [], { background: color, width: `${100 * fraction}%` });

function createRankingRow(name, marks, caption) {
  const track = createHtml("span", "track", [...marks, createHtml("span", "caption", [caption])]);
  return createHtml("div", "row", [createHtml("span", "name", [name]), track]);
}

function drawRanking() {
  const { topics } = report;
  const maxPosts = Math.max(...topics.map(({ posts }) => posts));
  const scoreTicks = computeScoreTicks(topics.map(({ mean_score }) => mean_score).filter((score) => score !== null));
  const createScoreMark = (score) => {
    const left = `${(100 * (score - scoreTicks[0])) / (scoreTicks.at(-1) - scoreTicks[0])}%`;
    return createHtml("span", "scale", [createHtml("span", "dot", [], { left, background: LINE_COLOR })]);
  };
  const createRow = (counts) => {
    const { topic, posts, negative_share, mean_score } = counts;
    const hasScore = isScore && mean_score !== null;
    const captionValues = { posts: formatCount(posts), share: formatPercent(negative_share), score: hasScore && formatScore(mean_score) };
    const row = hasScore
      ? createRankingRow(topic, [createScoreMark(mean_score)], formatMessage("score_caption", captionValues))
      : createRankingRow(
          topic,
          polaritySeries.map(({ color, getValue }) => createBar(color, getValue(counts) / maxPosts)),
          hasPolarity ? formatMessage("share_caption", captionValues) : captionValues.posts,
        );
    if (counts.view_index) addViewToggle(row, counts.view_index);
    const tooltipSeries = [...polaritySeries, ...(hasScore ? [scoreSeries, ...shareSeries] : [])];
    addTooltip(row, (event) => showTooltip(event, topic, tooltipSeries.map((series) => formatEntry(series, counts))));
    return row;
  };
  getElement("ranking").append(...topics.map(createRow));
  if (isScore) {
    const limits = [scoreTicks[0], scoreTicks.at(-1)].map((tick) => createHtml("span", "note", [formatScore(tick)]));
    getElement("ranking").append(createHtml("div", "row", [createHtml("span", ""), createHtml("span", "scale-labels", limits)]));
  }
}

function drawLabelShares() {
  const sumPeriods = (getCount) => view.periods.reduce((sum, period) => sum + getCount(period), 0);
  const postCount = sumPeriods(({ posts }) => posts);
  const totals = report.labels.map((label, index) => ({ ...label, count: sumPeriods(({ labels }) => labels[index]) }));
  const createRow = ({ name, color, count }) => {
    const caption = formatMessage("count_caption", { share: formatPercent(count / postCount), posts: formatCount(count) });
    return createRankingRow(name, [createBar(color, count / postCount)], caption);
  };
  getElement("label-shares").replaceChildren(...totals.sort((first, second) => second.count - first.count).map(createRow));
}

getElement("topic").addEventListener("change", ({ target }) => selectView(Number(target.value)));
getElement("legend").append(...allSeries.map(createLegendButton));
getElement("zoom").addEventListener("pointerdown", startZoomDrag);
getElement("zoom").addEventListener("keydown", handleZoomKey);
getElement("zoom-reset").addEventListener("click", () => setZoom(0, periodCount));
addTooltip(getElement("timeline"), showPeriodTooltip);
addEventListener("pointerdown", (event) => event.pointerType === "touch" && hideTooltip());
addEventListener("scroll", hideTooltip);
new ResizeObserver(drawTimeline).observe(getElement("timeline"));
setZoom(0, periodCount);
drawRanking();
selectView(0);
