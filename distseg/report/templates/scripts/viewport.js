// Zooms and pans several frames together. Points are { x, y } in fractions of the picture.

const MAX_ZOOM = 64;
const ZOOM_STEP = 2;
const WHEEL_PIXELS_PER_DOUBLING = 150;
const CURSOR_STEP = 0.02; // As a fraction of the frame.
const MIN_DRAG_PIXELS = 5;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const clamp = (value, minimum, maximum) => Math.min(maximum, Math.max(minimum, value));

/** Dispatches "cursormove" when `cursor` changes, and "pick" when the user clicks or presses Enter there. */
class Viewport extends EventTarget {
  zoom = 1;
  origin = { x: 0, y: 0 }; // The point in the frame's top left corner.
  cursor = { x: 0.5, y: 0.5 };
  #root;
  #pointers = new Map(); // The last event of each pointer that is down.
  #dragPixels = 0;

  constructor(root) {
    super();
    this.#root = root;
    for (const frame of root.querySelectorAll(".frame")) {
      frame.addEventListener("pointerdown", (event) => this.#handlePointerDown(frame, event));
      frame.addEventListener("pointermove", (event) => this.#handlePointerMove(frame, event));
      frame.addEventListener("lostpointercapture", (event) => this.#pointers.delete(event.pointerId));
      frame.addEventListener("click", () => this.#handleClick());
      frame.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
      frame.addEventListener("keydown", (event) => this.#handleKey(event));
    }
  }

  /** Multiplies the zoom by `factor`. The point `anchor`, by default the frame's centre, does not move. */
  scaleZoom(factor, anchor = { x: this.origin.x + 0.5 / this.zoom, y: this.origin.y + 0.5 / this.zoom }) {
    const zoom = clamp(this.zoom * factor, 1, MAX_ZOOM);
    const ratio = this.zoom / zoom;
    this.zoom = zoom;
    this.#setOrigin(anchor.x - (anchor.x - this.origin.x) * ratio, anchor.y - (anchor.y - this.origin.y) * ratio);
  }

  resetZoom() {
    this.scaleZoom(1 / MAX_ZOOM);
  }

  #setOrigin(x, y) {
    const limit = 1 - 1 / this.zoom;
    this.origin = { x: clamp(x, 0, limit), y: clamp(y, 0, limit) };
    this.#updateStyle();
  }

  #setCursor(x, y) {
    this.cursor = { x: clamp(x, 0, 1), y: clamp(y, 0, 1) };
    this.#updateStyle();
    this.dispatchEvent(new Event("cursormove"));
  }

  #updateStyle() {
    const { zoom, origin, cursor } = this;
    const properties = { zoom, x: origin.x, y: origin.y, "cursor-x": cursor.x, "cursor-y": cursor.y };
    for (const [name, value] of Object.entries(properties)) this.#root.style.setProperty(`--${name}`, value);
    this.#root.classList.toggle("zoomed", zoom > 1);
  }

  #moveCursorToPointer(frame, { clientX, clientY }) {
    const { left, top, width, height } = frame.getBoundingClientRect();
    const { zoom, origin } = this;
    this.#setCursor(origin.x + (clientX - left) / width / zoom, origin.y + (clientY - top) / height / zoom);
  }

  #handlePointerDown(frame, event) {
    if (event.button !== 0) return;
    frame.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, event);
    this.#dragPixels = 0;
    this.#moveCursorToPointer(frame, event);
  }

  #handlePointerMove(frame, event) {
    const previous = this.#pointers.get(event.pointerId);
    if (previous) {
      const measureDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
      const other = [...this.#pointers.values()].find((pointer) => pointer !== previous);
      if (other) this.scaleZoom(measureDistance(event, other) / (measureDistance(previous, other) || 1), this.cursor);
      const divisor = this.zoom * this.#pointers.size;
      this.#setOrigin(
        this.origin.x - (event.clientX - previous.clientX) / frame.clientWidth / divisor,
        this.origin.y - (event.clientY - previous.clientY) / frame.clientHeight / divisor,
      );
      this.#dragPixels += measureDistance(event, previous);
      this.#pointers.set(event.pointerId, event);
    }
    if (this.#pointers.size < 2) this.#moveCursorToPointer(frame, event);
  }

  #handleClick() {
    if (this.#dragPixels < MIN_DRAG_PIXELS) this.dispatchEvent(new Event("pick"));
  }

  #handleWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return; // The wheel alone scrolls the page.
    event.preventDefault();
    this.scaleZoom(2 ** (-event.deltaY / WHEEL_PIXELS_PER_DOUBLING), this.cursor);
  }

  #handleKey(event) {
    const { key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key in ARROW_DIRECTIONS) this.#stepCursor(...ARROW_DIRECTIONS[key]);
    else if (key === "+" || key === "=") this.scaleZoom(ZOOM_STEP, this.cursor);
    else if (key === "-") this.scaleZoom(1 / ZOOM_STEP, this.cursor);
    else if (key === "0") this.resetZoom();
    else if (key === "Enter" || key === " ") this.dispatchEvent(new Event("pick"));
    else return;
    event.preventDefault();
  }

  /** Moves the cursor by one step, and pans as far as is needed to keep it in the frame. */
  #stepCursor(directionX, directionY) {
    const step = CURSOR_STEP / this.zoom;
    this.#setCursor(this.cursor.x + directionX * step, this.cursor.y + directionY * step);
    const follow = (origin, cursor) => clamp(origin, cursor + step - 1 / this.zoom, cursor - step);
    this.#setOrigin(follow(this.origin.x, this.cursor.x), follow(this.origin.y, this.cursor.y));
  }
}
