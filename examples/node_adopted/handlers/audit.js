// An ordinary handler. It does not use the library, and throws on an order that has no status.
exports.handler = async (event) => {
  for (const { eventName, dynamodb } of event.Records) {
    const status = eventName === "REMOVE" ? "DELETED" : dynamodb.NewImage.status.S.toUpperCase();
    console.log(JSON.stringify({ order: dynamodb.Keys.id.S, status }));
  }
};
