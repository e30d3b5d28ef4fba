// Uses the SAM example's wrapper, which the test copies beside this file. Each item scripts its own outcome.
import { setTimeout as sleep } from "node:timers/promises";
import { createRecordHandler } from "./record-handler.mjs";

let runningCount = 0;

async function processRecord({ dynamodb: { NewImage: item } }) {
  console.log(`started ${item.label.S} running=${++runningCount}`);
  await sleep(Number(item.delay?.N ?? 0));
  runningCount--;
  if (item.error) throw Object.assign(new Error("scripted"), { name: item.error.S });
  if (item.throws_null) throw null;
  console.log(`applied ${item.label.S}`);
}

export const handler = createRecordHandler(processRecord, 3);
