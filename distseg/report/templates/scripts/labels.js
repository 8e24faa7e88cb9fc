// Decodes the label images that label_encoding.py wrote, and draws them.

const ARRAY_TYPES = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array };
const MASK_ALPHA = 200; // The image shows faintly through the classes that are not selected.

async function decodeArray({ itemSize, base64 }) {
  const compressed = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new ARRAY_TYPES[itemSize](await new Response(stream).arrayBuffer());
}

const parseColour = (text) => [1, 3, 5].map((start) => parseInt(text.slice(start, start + 2), 16));

/** Returns the RGBA colour that contrasts with the selected class. */
function chooseMaskColour(selectedColour) {
  const [red, green, blue] = parseColour(selectedColour ?? "#000000");
  const isDark = 0.299 * red + 0.587 * green + 0.114 * blue < 110;
  return isDark ? [255, 255, 255, MASK_ALPHA] : [16, 20, 28, MASK_ALPHA];
}

class LabelCanvas {
  #stackCellIndices; // Those of all the planes, one after the other.

  static async decode(canvas, { width, height, cells, tables }) {
    const [cellIndices, ...labelTables] = await Promise.all([cells, ...tables].map(decodeArray));
    return new LabelCanvas(Object.assign(canvas, { width, height }), cellIndices, labelTables);
  }

  constructor(canvas, cellIndices, labelTables) {
    this.canvas = canvas;
    this.#stackCellIndices = cellIndices;
    this.labelTables = labelTables;
    this.selectPlane(0);
  }

  selectPlane(planeIndex) {
    const pixelCount = this.canvas.width * this.canvas.height;
    this.cellIndices = this.#stackCellIndices.subarray(planeIndex * pixelCount, (planeIndex + 1) * pixelCount);
  }

  /** Returns the row and column of a point whose coordinates are fractions of the picture. */
  locatePixel({ x, y }) {
    const { width, height } = this.canvas;
    return { row: Math.min(height - 1, Math.floor(y * height)), column: Math.min(width - 1, Math.floor(x * width)) };
  }

  getLabel(viewIndex, { row, column }) {
    return this.labelTables[viewIndex][this.cellIndices[row * this.canvas.width + column]];
  }

  /** Draws class n in `colours[n - 1]`, which is null for nodata. A `selectedLabel` of 0 selects no class. */
  drawLabels(viewIndex, colours, selectedLabel) {
    const maskColour = selectedLabel ? chooseMaskColour(colours[selectedLabel - 1]) : null;
    const components = new Uint8Array(4 * (colours.length + 1));
    for (const [index, colour] of colours.entries()) {
      if (maskColour && index + 1 !== selectedLabel) components.set(maskColour, 4 * (index + 1));
      else if (colour) components.set([...parseColour(colour), 255], 4 * (index + 1));
    }
    const palette = new Uint32Array(components.buffer);
    const labelTable = this.labelTables[viewIndex];
    const pixelCount = this.cellIndices.length;
    const packedColours = new Uint32Array(pixelCount);
    for (let index = 0; index < pixelCount; index++) packedColours[index] = palette[labelTable[this.cellIndices[index]]];
    const image = new ImageData(new Uint8ClampedArray(packedColours.buffer), this.canvas.width);
    this.canvas.getContext("2d").putImageData(image, 0, 0);
  }
}
