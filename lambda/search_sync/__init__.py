"""The reference app's Lambda functions, which sync a DynamoDB table of products to OpenSearch and a Valkey cache."""
