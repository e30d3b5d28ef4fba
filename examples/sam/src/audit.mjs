import { createRecordHandler } from "./record-handler.mjs";

// Throws on an order that has no status.
async function auditOrder({ eventName, dynamodb }) {
  const status = eventName === "REMOVE" ? "DELETED" : dynamodb.NewImage.status.S;
  console.log(JSON.stringify({ order: dynamodb.Keys.id.S, status }));
}

const CONCURRENCY = 10;
export const handler = createRecordHandler(auditOrder, CONCURRENCY);
