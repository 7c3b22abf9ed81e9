// Turns drags and keys on an axis of the parallel coordinates into a range of its values.
import { setBrush } from "lib/selection.js";

const KEY_STEP = 0.05; // of the axis's height
const MIN_DRAG = 0.015; // a shorter one is a click, which clears the range
let drag = null; // its `start`, the range's heights if it is `held`, and the `latest` heights that it has set

function setHeights(axis, heights, options) {
  const [low, high] = heights.toSorted((a, b) => a - b).map((height) => axis.valueAt(height));
  // As many digits as tell the two ends apart, which keeps the address short.
  const digits = 3 + Math.max(0, Math.ceil(Math.log10(Math.abs(high) / (high - low || 1))));
  setBrush(axis, [low, high].map((value) => Number(value.toPrecision(Math.min(17, digits)))), options);
}

function moved([low, high], distance) {
  const allowed = Math.max(-low, Math.min(1 - high, distance));
  return [low + allowed, high + allowed];
}

const resized = ([low, high], distance) => [low, Math.max(low + KEY_STEP, Math.min(1, high + distance))];

function pointerHeight({ currentTarget, clientY }) {
  const { bottom, height } = currentTarget.getBoundingClientRect();
  return Math.max(0, Math.min(1, (bottom - clientY) / height));
}

export function brushHandlers(axis, range) {
  const heights = range?.map((value) => axis.heightOf(value));
  return {
    onpointerdown(event) {
      const start = pointerHeight(event);
      drag = { start, held: heights && heights[0] <= start && start <= heights[1] && heights };
      event.currentTarget.setPointerCapture(event.pointerId);
    },
    onpointermove(event) {
      const height = drag && pointerHeight(event);
      if (!drag || (!drag.latest && Math.abs(height - drag.start) < MIN_DRAG)) return;
      drag.latest = drag.held ? moved(drag.held, height - drag.start) : [drag.start, height];
      setHeights(axis, drag.latest, { isPassing: true });
    },
    onpointerup() {
      if (drag?.latest) setHeights(axis, drag.latest);
      else if (drag) setBrush(axis, null);
      drag = null;
    },
    onpointercancel() {
      drag = null;
    },
    onkeydown(event) {
      if (event.key === "Escape") setBrush(axis, null);
      const step = { ArrowUp: KEY_STEP, ArrowDown: -KEY_STEP }[event.key];
      if (!step) return;
      event.preventDefault();
      if (heights) setHeights(axis, (event.shiftKey ? resized : moved)(heights, step));
      else setHeights(axis, step > 0 ? [0.7, 1] : [0, 0.3]);
    },
  };
}
