import { applyRecord } from "./sink.mjs";

export const handler = async (event) => {
  await Promise.all(event.Records.map(applyRecord));
};
