// The client that the handlers write through. Its state is in files in this directory, so that a test can read and change it.
import { appendFileSync, existsSync } from "node:fs";
import { setTimeout } from "node:timers/promises";

const seenEventIds = new Set();

export async function applyRecord(record) {
  const item = record.dynamodb.NewImage;
  const [id, version] = [item.id.S, item.n.N];
  if (process.env.DEDUPLICATE && seenEventIds.has(record.eventID)) return;
  if (item.latency) await setTimeout(Number(item.latency.N));
  if (existsSync(new URL(`reject-${id}-${version}`, import.meta.url))) throw new RangeError("unknown currency");
  appendFileSync(new URL("applied.txt", import.meta.url), `${id} ${version}\n`);
  seenEventIds.add(record.eventID);
}
