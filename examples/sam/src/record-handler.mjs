const KINDS_BY_ERROR_NAME = { PoisonRecord: "poison", RetryLater: "transient" };

// Returns a handler that calls `processRecord` for each record and reports a result per record.
// Up to `concurrency` ordering keys run at once. Each key's records run in order, and stop at its first failure.
export const createRecordHandler = (processRecord, concurrency = 1) => async (event, context) => {
  const getOrderingKey = ({ dynamodb: { Keys } }) =>
    JSON.stringify((event.resilientStreamOrderBy ?? Object.keys(Keys).sort()).map((name) => Keys[name]));
  const groups = [...Map.groupBy(event.Records, getOrderingKey).values()];
  // A timeout would discard all results, so no record starts in the last quarter of the invocation.
  const reservedMillis = context.getRemainingTimeInMillis() / 4;
  const unapplied = new Set(event.Records);
  const failures = new Map();

  async function runWorker() {
    while (groups.length > 0) {
      for (const record of groups.shift()) {
        if (context.getRemainingTimeInMillis() < reservedMillis) return;
        try {
          await processRecord(record);
          unapplied.delete(record);
        } catch (error) {
          const { name: type, message, stack: traceback } = error instanceof Error ? error : new Error(error);
          const kind = KINDS_BY_ERROR_NAME[type] ?? "error";
          failures.set(record, { eventID: record.eventID, kind, type, message, traceback });
          break;
        }
      }
    }
  }
  await Promise.all(Array.from({ length: concurrency }, runWorker));

  const untried = [...unapplied].filter((record) => !failures.has(record));
  return {
    batchItemFailures: [...unapplied].slice(0, 1).map(({ dynamodb }) => ({ itemIdentifier: dynamodb.SequenceNumber })),
    resilientStream: { failed: [...failures.values()], untried: untried.map(({ eventID }) => eventID) },
  };
};
