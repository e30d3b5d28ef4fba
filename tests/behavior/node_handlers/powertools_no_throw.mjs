import { BatchProcessor, EventType, processPartialResponse } from "@aws-lambda-powertools/batch";
import { applyRecord } from "./sink.mjs";

const processor = new BatchProcessor(EventType.DynamoDBStreams);

export const handler = async (event, context) =>
  processPartialResponse(event, applyRecord, processor, { context, throwOnFullBatchFailure: false });
