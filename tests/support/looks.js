// What the tests of every page ask of it. Each function gives the things that are wrong.

const isShown = (element) => element.checkVisibility({ visibilityProperty: true });
const nameOf = (element) => element.outerHTML.slice(0, 120);

/** Text whose contrast is below WCAG's 4.5. */
function faintText() {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const layers = (element) => (element ? [...layers(element.parentElement), getComputedStyle(element)] : []);
  const hasText = (element) => [...element.childNodes].some((node) => node instanceof Text && node.data.trim());
  return [...document.querySelectorAll("body *")].flatMap((element) => {
    if (!(hasText(element) || element.placeholder) || !isShown(element)) return [];
    if (element.closest(":disabled, [aria-disabled=true]")) return [];
    const styles = layers(element);
    canvas.globalAlpha = 1;
    const behind = styles.map((style) => paint(style.backgroundColor)).at(-1);
    canvas.globalAlpha = styles.reduce((product, style) => product * style.opacity, 1);
    const text = paint(getComputedStyle(element, element.placeholder ? "::placeholder" : null).color);
    const contrast = Math.max(text / behind, behind / text);
    return contrast < 4.5 ? [`${contrast.toFixed(2)} ${nameOf(element)}`] : [];
  });
}

const reached = new WeakSet();
addEventListener("focusin", ({ target }) => reached.add(target));

/** What a mouse can use, and the focus has not been in. A list has keys for its rows, and a chart a table. */
function unreached() {
  const isControl = (element) =>
    element.matches("a[href], button, input, select, textarea, summary, [tabindex]") ||
    (getComputedStyle(element).cursor === "pointer" && !element.closest("a, button, summary, label"));
  return [...document.querySelectorAll("body *")]
    .filter((element) => isControl(element) && isShown(element) && !reached.has(element))
    .filter((element) => !element.matches(":disabled, [role=listbox] *, [role=tree] *, .plot *"))
    .map(nameOf);
}

window.looks = { faintText, unreached };
