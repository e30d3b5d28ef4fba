"""The adapters for AWS. No other package of the runtime imports boto3."""
