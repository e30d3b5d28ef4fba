import { applyRecord } from "./sink.mjs";

export const handler = async (event) => {
  for (const record of event.Records) {
    await applyRecord(record).catch(console.error);
  }
};
