// An ordinary stream handler. It throws on an order that has no status.
export async function handler(event) {
  for (const { eventName, dynamodb } of event.Records) {
    const status = eventName === "REMOVE" ? "DELETED" : dynamodb.NewImage.status.S;
    console.log(JSON.stringify({ order: dynamodb.Keys.id.S, status }));
  }
}
