// An undecorated handler, with the same sink as decorated.py.
const fs = require("node:fs");

const sink = process.env.SINK;

exports.handler = async (event) => {
  for (const { dynamodb } of event.Records) {
    if (fs.existsSync(`${sink}/down`)) {
      fs.appendFileSync(`${sink}/failed`, ".");
      throw new Error("connect ECONNREFUSED 127.0.0.1:5432");
    }
    const price = dynamodb.NewImage?.price;
    if (price?.S && !fs.existsSync(`${sink}/fixed`)) {
      throw new TypeError(`price must be a number, but is ${price.S}`);
    }
    const value = price ? (price.S ?? Number(price.N)) : null;
    fs.appendFileSync(`${sink}/applied`, JSON.stringify([dynamodb.Keys.id.S, value]) + "\n");
  }
};
