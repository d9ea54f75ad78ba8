// The end of a job's output, followed as it grows.

import { get } from "../api.js";
import { h, patch } from "../dom.js";
import { mebibytes } from "../format.js";
import { Watch } from "../live.js";
import { empty, note, problem } from "../parts.js";

const KEPT = 200_000;
/** The length of a reply that does not reach the end. */
const MIB = 1 << 20;
/** A running job's output comes from its site, so one that says nothing is asked ever less often. */
const PAUSE = { least: 1, most: 8 };

export function outputPane(lifetime) {
  let source = {};
  let tail, pause;
  const [remark, text] = [h("div"), h("pre.scroll", { tabindex: 0, role: "log", "aria-live": "off" })];
  const waiting = h("button", { hidden: true }, "Newer output");
  const element = h("div.output", { hidden: true }, remark, text, waiting);
  const watch = new Watch(lifetime, update, (message) => patch(remark, problem(message)), {
    every: 10,
    events: false,
  });

  async function update(signal) {
    if (!source.id) return Infinity;
    const read = (offset) => get(`/v1/jobs/${source.id}/${source.read}/${offset}`, signal);
    let [part, taken, skips] = [null, 0, 0];
    while (skips < 2 || part.settled) {
      part = await read(tail.offset);
      if (part.starts !== tail.starts && tail.offset)
        tail = newTail(); // the job has started again
      else if (!part.data) break;
      else {
        const bytes = Uint8Array.from(atob(part.data), (letter) => letter.charCodeAt(0));
        const whole = tail.text + tail.decoder.decode(bytes, { stream: true });
        tail.cut ||= whole.length > KEPT;
        Object.assign(tail, {
          text: whole.slice(-KEPT),
          offset: tail.offset + bytes.length,
          starts: part.starts,
        });
        pause = 0;
        if (bytes.length < MIB && !part.settled) break; // it has caught up with a job that is still writing
        if ((taken += bytes.length) > 2 * MIB)
          [tail, taken, skips] = [await skipped(tail, read), 0, skips + 1];
      }
    }
    draw();
    pause = Math.min(Math.max(pause * 1.5, PAUSE.least), PAUSE.most);
    return part.settled ? Infinity : pause;
  }

  const isAtEnd = () => text.scrollHeight - text.scrollTop - text.clientHeight < 24;

  /** Text that the user has scrolled back to stays put, so nothing is cut from its start meanwhile. */
  function draw() {
    const [following, old, fresh] = [isAtEnd(), text.firstChild, asOnScreen(tail.text)];
    const cut = `This is the end of ${mebibytes(Math.ceil(tail.offset / MIB))}. \`grid logs ${source.id}\` shows it all.`;
    const grows = old && fresh.startsWith(old.data);
    waiting.hidden = Boolean(following || grows);
    if (!waiting.hidden) return;
    if (following)
      patch(
        remark,
        source.note ? note(source.note) : null,
        tail.cut ? note(cut) : !tail.text && empty(source.silence),
      );
    // Appending leaves alone what the user has selected.
    if (grows) old.appendData(fresh.slice(old.length));
    else patch(text, fresh);
    if (following) text.scrollTop = text.scrollHeight;
  }

  text.addEventListener("scroll", () => !waiting.hidden && isAtEnd() && draw());
  waiting.addEventListener("click", () => (text.scrollTop = text.scrollHeight));

  return {
    element,
    /** `wanted` has the job's `id`, `state` and `starts`, and what the manager says of the stream. */
    show(wanted) {
      const differs = (name) => wanted[name] !== source[name];
      const other = ["id", "read"].some(differs);
      if (!other && !["state", "starts", "silence"].some(differs)) return;
      [source, pause, element.hidden] = [wanted, 0, !wanted.id];
      if (other) {
        [tail, waiting.hidden] = [newTail(), true];
        for (const part of [remark, text]) patch(part);
      }
      watch.refresh();
    },
  };
}

const newTail = () => ({ text: "", offset: 0, starts: null, cut: false, decoder: new TextDecoder() });

/** Go on from within a mebibyte of the end. The API does not tell the length, so that takes a search. */
async function skipped(tail, read) {
  let [offset, leap] = [tail.offset, MIB];
  const isBeforeEnd = async () => Boolean((await read(offset + leap + KEPT)).data);
  for (; await isBeforeEnd(); leap *= 2) offset += leap;
  while ((leap /= 2) >= MIB) if (await isBeforeEnd()) offset += leap;
  return offset === tail.offset ? tail : { ...newTail(), offset, starts: tail.starts, cut: true };
}

/** Without colour codes, and with only the last state of a progress bar that redraws its line. */
function asOnScreen(text) {
  const lines = text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}
