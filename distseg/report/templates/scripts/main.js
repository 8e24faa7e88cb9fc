// Holds the state of the page, and connects the controls to it.

const report = JSON.parse(getElement("report-data").textContent);
const findSlots = (root) => new Map([...root.querySelectorAll("[data-slot]")].map((node) => [node.dataset.slot, node]));
const views = new Map(
  report.views.map((view, index) => [view.key, { ...view, index, legend: new Legend(view.names, view.legendColours) }]),
);
const slider = getElement("k");
const filterToggle = getElement("filtered");
const labelCanvas = report.labels && (await LabelCanvas.decode(getElement("labels"), report.labels));

let view = findSelectedView();
let selectedLabel = 0;
view.slots = findSlots(document);

function findSelectedView() {
  return views.get(slider.value === slider.defaultValue && filterToggle?.checked ? "filtered" : slider.value);
}

function getPalette({ palettes }) {
  return (palettes.find(([name]) => name === getElement("palette")?.value) ?? palettes[0])[1];
}

function resolveClasses(ofView) {
  return ofView.legend.resolveClasses(getPalette(ofView));
}

function setColourProperties(prefix, classes) {
  for (const [index, { colour }] of classes.entries()) document.body.style.setProperty(`--${prefix}-${index + 1}`, colour);
}

function renderClasses() {
  const classes = resolveClasses(view);
  const mergedClasses = view.legend.mergeClasses(getPalette(view));
  const parentView = views.get(String(view.k - 1));
  setColourProperties("class", classes);
  if (parentView) setColourProperties("parent", resolveClasses(parentView));
  labelCanvas?.drawLabels(view.index, classes.map(({ name, colour }) => (name ? colour : null)), selectedLabel);
  updateEditorRows(classes, selectedLabel);
  renderMergedClasses(view, mergedClasses);
  renderSelection(view, classes, selectedLabel);
  getElement("command").textContent = view.legend.isEdited ? view.editedCommand : view.command;
  getElement("download").disabled = view.key === "filtered" || !mergedClasses.length;
}

function showSelectedView() {
  view = findSelectedView();
  view.slots ??= findSlots(document.importNode(getElement(`view-${view.key}`).content, true));
  selectedLabel = 0;
  for (const [name, node] of findSlots(document)) node.replaceWith(view.slots.get(name));
  for (const node of document.querySelectorAll("[data-k]")) node.classList.toggle("shown", node.dataset.k === slider.value);
  getElement("shown").textContent = view.k;
  getElement("readout")?.replaceChildren();
  if (filterToggle) filterToggle.disabled = slider.value !== slider.defaultValue;
  document.body.classList.toggle("filtered", view.key === "filtered");
  createEditorRows(view, view.key === "filtered");
  renderClasses();
}

/** Calls `update`, then scrolls so that `node` is where it was, whatever changed its height above it. */
function preservePosition(node, update) {
  const { top } = node.getBoundingClientRect();
  update();
  scrollBy(0, node.getBoundingClientRect().top - top);
}

function selectClass(label) {
  selectedLabel = label;
  renderClasses();
  const editor = getElement("editor");
  const row = editor.children[label - 1];
  // `scrollIntoView` would also scroll the page, away from the picture.
  if (row) editor.scrollTop = clamp(editor.scrollTop, row.offsetTop + row.offsetHeight - editor.clientHeight, row.offsetTop);
}

function toggleClass(label) {
  selectClass(label === selectedLabel ? 0 : label);
}

function downloadLegend() {
  const csv = view.legend.formatCsv(getPalette(view));
  const href = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "legend.csv" }).click();
  view.legend.hasUnsavedEdits = false;
}

function connectEditor(editor) {
  const getRowLabel = (event) => Number(event.target.closest("[data-label]").dataset.label);
  editor.addEventListener("input", (event) => {
    const { type, value } = event.target;
    if (type === "color") view.legend.setColour(getRowLabel(event) - 1, value);
    else view.legend.setName(getRowLabel(event) - 1, value);
    renderClasses();
  });
  editor.addEventListener("click", (event) => {
    if (event.target.matches("button")) toggleClass(getRowLabel(event));
  });
  editor.addEventListener("focusin", (event) => {
    if (!event.target.matches(".name")) return;
    event.target.select();
    selectClass(getRowLabel(event));
  });
}

function connectViewport(viewport) {
  const readCursor = () => {
    const pixel = labelCanvas.locatePixel(viewport.cursor);
    return { ...pixel, label: labelCanvas.getLabel(view.index, pixel) };
  };
  viewport.addEventListener("pick", () => toggleClass(readCursor().label));
  viewport.addEventListener("cursormove", () => {
    const { row, column, label } = readCursor();
    const { stride } = report.labels;
    const description = label ? describeClass(label, resolveClasses(view)[label - 1]) : "nodata";
    getElement("readout").textContent = `Row ${row * stride}, column ${column * stride} is ${description}`;
  });
  getElement("zoom-in").addEventListener("click", () => viewport.scaleZoom(ZOOM_STEP));
  getElement("zoom-out").addEventListener("click", () => viewport.scaleZoom(1 / ZOOM_STEP));
  getElement("zoom-reset").addEventListener("click", () => viewport.resetZoom());
  getElement("opacity").addEventListener("input", ({ target }) => {
    getElement("pictures").style.setProperty("--opacity", target.value / 100);
  });
}

function connectPlaneSliders({ labels, images }) {
  const sliders = [...document.querySelectorAll("[data-axis]")];
  const selectPlane = () => {
    let planeIndex = 0;
    for (const node of sliders) {
      const axisLabels = labels[node.dataset.axis];
      planeIndex = planeIndex * axisLabels.length + node.valueAsNumber;
      node.ariaValueText = document.querySelector(`output[for="${node.id}"]`).value = axisLabels[node.valueAsNumber];
    }
    getElement("image").src = getElement("underlay").src = images[planeIndex];
    getElement("readout").replaceChildren();
    labelCanvas.selectPlane(planeIndex);
  };
  for (const node of sliders) {
    node.addEventListener("input", () => {
      selectPlane();
      renderClasses();
    });
  }
  selectPlane();
}

slider.addEventListener("input", showSelectedView);
filterToggle?.addEventListener("input", showSelectedView);
getElement("palette")?.addEventListener("input", renderClasses);
getElement("download").addEventListener("click", downloadLegend);
getElement("nearest").addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  selectClass(Number(button.value));
  getElement("nearest").firstElementChild.focus({ preventScroll: true }); // The clicked button has been replaced.
});
for (const node of document.querySelectorAll("[data-k]")) {
  node.addEventListener("click", () => {
    slider.value = node.dataset.k;
    preservePosition(node, showSelectedView);
  });
}
addEventListener("keydown", ({ key }) => {
  if (key === "Escape") selectClass(0);
});
addEventListener("beforeunload", (event) => {
  if (views.values().some(({ legend }) => legend.hasUnsavedEdits)) event.preventDefault();
});
connectEditor(getElement("editor"));
if (labelCanvas) {
  getElement("underlay").src = getElement("image").src;
  connectViewport(new Viewport(getElement("pictures")));
}
if (report.planes) connectPlaneSliders(report.planes);
showSelectedView();
