const WHOLE = new Intl.NumberFormat("en");
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = (number: number) => WHOLE.format(number);

export function plural(number: number, one: string, many = `${one}s`) {
  return `${count(number)} ${number === 1 ? one : many}`;
}

function scaled(value: number, step: number, units: string[]) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= step;
  return `${THREE_DIGITS.format(value)} ${units[unit]}`;
}

export const duration = (nanoseconds: number) =>
  nanoseconds < 0.5 ? "0" : scaled(Math.round(nanoseconds), 1000, ["ns", "µs", "ms", "s"]);

export const size = (bytes: number) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);

/** A time since the start, with enough digits to tell it from one that is `step` away. */
export function moment(nanoseconds: number, step = 1000) {
  const needed = Math.max(0, Math.min(9, 9 - Math.floor(Math.log10(step) + 1e-6)));
  const digits = needed > 3 ? 3 * Math.ceil(needed / 3) : needed;
  return `${(nanoseconds / 1e9).toFixed(digits).replace(/(?<=\.(?:\d{3})+)(?=\d)/g, "\u202f")} s`;
}
