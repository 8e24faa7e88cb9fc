// The names and colours of one K. Merging follows core/legend_table.py, and the CSV follows io/csv_files.py.

const SPACING = /[\s\x00-\x1f\x85]+/g;
const FORMULA_START = /(^|[;,])(?=[\s"]*[=+\-@])/g;
const BYTE_ORDER_MARK = "\ufeff"; // Without it, Excel does not read the file as UTF-8.

const cleanName = (name) => name.replace(SPACING, " ").trim();
// The round trip through upper case stands in for Unicode case folding, which maps "ß" to "ss".
const normalizeName = (name) => cleanName(name).normalize("NFC").toLowerCase().toUpperCase();
const formatCsvText = (text) => `"${text.replace(FORMULA_START, "$1'").replaceAll('"', '""')}"`;

class Legend {
  isEdited = false;
  hasUnsavedEdits = false;

  /** A colour of null is taken from the palette. An empty name gives nodata. */
  constructor(names, colours) {
    this.names = [...names];
    this.colours = [...colours];
  }

  setName(index, name) {
    this.names[index] = name;
    this.#markEdited();
  }

  /** Sets the colour of a class and of those that it is merged with. */
  setColour(index, colour) {
    const key = normalizeName(this.names[index]);
    for (const [other, name] of this.names.entries()) {
      if (other === index || (key && normalizeName(name) === key)) this.colours[other] = colour;
    }
    this.#markEdited();
  }

  /** Returns the merged classes in label order, each with the `indices` of its members. */
  mergeClasses(palette) {
    const groups = Map.groupBy(this.names.keys(), (index) => normalizeName(this.names[index]));
    groups.delete("");
    return [...groups.values()].map((indices) => ({
      name: cleanName(this.names[indices[0]]),
      colour: indices.map((index) => this.colours[index]).find(Boolean) ?? palette[indices[0]],
      indices,
    }));
  }

  /** Returns the name and colour that each class has after merging. */
  resolveClasses(palette) {
    const classes = palette.map((colour, index) => ({ name: "", colour: this.colours[index] ?? colour }));
    for (const { name, colour, indices } of this.mergeClasses(palette)) {
      for (const index of indices) classes[index] = { name, colour };
    }
    return classes;
  }

  formatCsv(palette) {
    const rows = this.resolveClasses(palette).map(({ name, colour }, index) => [index + 1, formatCsvText(name), colour]);
    return BYTE_ORDER_MARK + ["class,name,colour", ...rows.map((row) => row.join(",")), ""].join("\r\n");
  }

  #markEdited() {
    this.isEdited = true;
    this.hasUnsavedEdits = true;
  }
}
