// Numbers and times as words.

export const sum = (numbers) => numbers.reduce((total, each) => total + (each ?? 0), 0);

export const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const mebibytes = (size) => (size < 1024 ? `${number(size)} MiB` : `${number(size / 1024, 1)} GiB`);

const two = (value) => String(value).padStart(2, "0");

export function span(seconds) {
  if (seconds > 0 && seconds < 1) return `${number(seconds, 2)}s`;
  const s = Math.max(Math.floor(seconds), 0);
  const [days, hours, minutes] = [s / 86400, (s / 3600) % 24, (s / 60) % 60].map(Math.floor);
  if (days) return `${days}d ${two(hours)}h`;
  if (hours) return `${hours}h ${two(minutes)}m`;
  return minutes ? `${minutes}m ${two(s % 60)}s` : `${s}s`;
}

let lead = 0;

/** The manager's time. Its computer's clock may differ from the browser's. */
export const now = () => Date.now() / 1000 + lead;

export function setClock(seconds) {
  if (Math.abs(seconds - now()) > 2) lead = seconds - Date.now() / 1000;
}

const date = (seconds) => new Date(seconds * 1000);
export const day = (seconds) => date(seconds).toLocaleDateString("en", { month: "short", day: "numeric" });
export const clock = (seconds, exact) =>
  date(seconds)
    .toTimeString()
    .slice(0, exact ? 8 : 5);

/** With its day, unless that is today. */
export function moment(seconds, exact = false) {
  const today = date(seconds).toDateString() === date(now()).toDateString();
  return `${today ? "" : `${day(seconds)} `}${clock(seconds, exact)}`;
}

/** A value of an ad in JSON form, as the ClassAd language writes it. */
export function classad(value) {
  if (value === null) return "undefined";
  if (Array.isArray(value)) return `{${value.map(classad).join(", ")}}`;
  if (typeof value === "object") {
    return `[${Object.entries(value)
      .map(([name, each]) => `${name} = ${classad(each)}`)
      .join("; ")}]`;
  }
  return (typeof value === "string" && value.match(/^\/Expr\((.*)\)\/$/s)?.[1]) || JSON.stringify(value);
}

/** The same, but a string has no quotes. */
export const plain = (value) =>
  value === undefined
    ? ""
    : typeof value === "string" && !value.startsWith("/Expr(")
      ? value
      : classad(value);
