// Numbers as text. What was not measured is a dash, never 0.

const UNMEASURED = "–";
const FUSED_HINT = "An estimate: the part of self time that is a share of kernels made for several modules";
const numberFormats = [0, 1, 2, 3].map(
  (digits) =>
    new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);
const countFormat = new Intl.NumberFormat("en-US", { maximumFractionDigits: 2 });
const compactFormat = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });

function time(value) {
  if (value == null) return UNMEASURED;
  if (value === 0) return "0";
  if (value < 0.0005) return "<0.001";
  return numberFormats[value >= 1000 ? 0 : value >= 100 ? 1 : value >= 1 ? 2 : 3].format(value);
}

function ms(value) {
  return value == null ? "not measured" : `${time(value)} ms`;
}

function percent(share) {
  if (share == null || !Number.isFinite(share)) return "";
  return share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

function count(value) {
  return value == null ? UNMEASURED : countFormat.format(value);
}

function scaled(value, base, units) {
  if (value == null) return UNMEASURED;
  const power = units.filter((_, exponent) => exponent && Math.abs(value) >= base ** exponent).length;
  return `${numberFormats[power ? 1 : 0].format(value / base ** power)} ${units[power]}`;
}

function bytes(value) {
  return scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
}

function flops(value) {
  return scaled(value, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"]);
}

function capitalised(text) {
  return text.replace(/^./, (first) => first.toUpperCase());
}

function sign(value) {
  return value > 0 ? "+" : value < 0 ? "−" : "";
}

function signedTime(value) {
  return Math.abs(value) < 0.0005 ? "0" : sign(value) + time(Math.abs(value));
}

function signedPercent(value) {
  if (value == null) return "";
  if (value >= 1000) return `${numberFormats[0].format(1 + value / 100)}×`;
  return `${sign(value)}${numberFormats[Math.abs(value) < 10 ? 1 : 0].format(Math.abs(value))}%`;
}

// Every kind of change has a mark and words as well as a colour.
const TONES = {
  slower: ["▲", "slower"],
  "holds-slower": ["△", "slower inside"],
  faster: ["▼", "faster"],
  "holds-faster": ["▽", "faster inside"],
  added: ["+", "added"],
  removed: ["−", "removed"],
  unclear: ["?", "unclear"],
  moved: ["↔", "moved"],
  mixed: ["±", "mixed"],
  same: ["", "not significant"],
};

function verdict(tone) {
  return h("span", { class: `verdict ${tone}` }, TONES[tone].join(" ").trim());
}
