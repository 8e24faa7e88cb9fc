// Renders the editor, the merged classes and the selected class. Names are only ever assigned as text.

const getElement = (id) => document.getElementById(id);
const cloneTemplate = (id) => document.importNode(getElement(id).content, true).firstElementChild;
const sumValues = (values) => values.reduce((total, value) => total + value, 0);
const formatNumber = (value) =>
  value.toLocaleString("en", value >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
const formatShare = (count, total) => `${((100 * count) / (total || 1)).toFixed(1)}%`;

/** Returns "class 3", followed by its name if that says more. */
function describeClass(label, { name }) {
  return name === `class ${label}` ? name : `class ${label}: ${name || "nodata"}`;
}

/** Replaces the editor's rows. It is not called during typing, which would drop the focus. */
function createEditorRows(view, isReadOnly) {
  const total = sumValues(view.pixelCounts);
  const rows = view.legend.names.map((name, index) => {
    const label = index + 1;
    const row = cloneTemplate("editor-row");
    row.dataset.label = label;
    Object.assign(row.querySelector("button"), { textContent: label, ariaLabel: `Highlight class ${label}` });
    Object.assign(row.querySelector(".colour"), { disabled: isReadOnly, ariaLabel: `Colour of class ${label}` });
    Object.assign(row.querySelector(".name"), { value: name, readOnly: isReadOnly, ariaLabel: `Name of class ${label}` });
    row.querySelector(".share").textContent = formatShare(view.pixelCounts[index], total);
    return row;
  });
  getElement("editor").replaceChildren(...rows);
}

function updateEditorRows(classes, selectedLabel) {
  for (const [index, row] of [...getElement("editor").children].entries()) {
    row.querySelector(".colour").value = classes[index].colour;
    row.querySelector("button").ariaPressed = index + 1 === selectedLabel;
  }
}

function renderMergedClasses(view, mergedClasses) {
  const sumMembers = (values, indices) => sumValues(indices.map((index) => values[index]));
  const total = sumValues(mergedClasses.map(({ indices }) => sumMembers(view.pixelCounts, indices)));
  const rows = mergedClasses.map(({ name, colour, indices }) => {
    const row = cloneTemplate("merged-row");
    row.querySelector(".swatch").style.background = colour;
    row.querySelector("bdi").textContent = name;
    row.cells[1].textContent = indices.map((index) => index + 1).join(", ");
    row.cells[2].textContent = formatShare(sumMembers(view.pixelCounts, indices), total);
    row.cells[3].textContent = formatNumber(sumMembers(view.areas ?? view.pixelCounts, indices));
    return row;
  });
  getElement("merged").replaceChildren(...rows);
  getElement("merged-size").textContent = view.areas ? `${view.areaQuantity}, ${view.areaSymbol}` : "Pixels";
  const customNames = mergedClasses.map(({ name }) => name).filter((name) => !/^class \d+$/.test(name));
  getElement("names").replaceChildren(...customNames.map((name) => new Option("", name)));
}

function renderSelection(view, classes, selectedLabel) {
  getElement("selection").textContent = selectedLabel
    ? `Selected: ${describeClass(selectedLabel, classes[selectedLabel - 1])}. Nearest, by distance between centres:`
    : "Select a class to see its spectrum and its nearest classes.";
  const buttons = (view.nearest[selectedLabel - 1] ?? []).map(([label, distance]) => {
    const button = cloneTemplate("nearest-class");
    button.value = label;
    button.querySelector(".swatch").style.background = classes[label - 1].colour;
    button.querySelector("bdi").textContent = describeClass(label, classes[label - 1]);
    button.querySelector("small").textContent = formatNumber(distance);
    return button;
  });
  getElement("nearest").replaceChildren(...buttons);
  document.body.classList.toggle("has-selection", selectedLabel > 0);
  for (const node of document.querySelectorAll("[data-label]")) {
    node.classList.toggle("selected", Number(node.dataset.label) === selectedLabel);
  }
}
