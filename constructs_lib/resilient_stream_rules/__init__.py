"""Internal. The event source mapping rules that the cdk-nag pack and `audit` share. It does not import the CDK."""
