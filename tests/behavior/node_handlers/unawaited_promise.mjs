import { applyRecord } from "./sink.mjs";

export const handler = async (event) => {
  event.Records.forEach(async (record) => await applyRecord(record));
};
