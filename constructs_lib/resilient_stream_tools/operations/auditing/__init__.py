"""The `audit` operation, which checks every DynamoDB and Kinesis stream mapping of an account and Region."""
