// A typical stream handler: it mirrors each product into a search index, and throws on any failure.
const { unmarshall } = require("@aws-sdk/util-dynamodb");

exports.handler = async (event) => {
  for (const record of event.Records) {
    const { id, name, price } = unmarshall(record.dynamodb.NewImage);
    await upsert(id, { name, price: price.toFixed(2) });
  }
};

async function upsert(id, document) {
  const response = await fetch(`${process.env.INDEX_URL}/_doc/${encodeURIComponent(id)}`, {
    method: "PUT",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(document),
  });
  if (!response.ok) {
    throw new Error(`The index responded with status ${response.status}`);
  }
}
