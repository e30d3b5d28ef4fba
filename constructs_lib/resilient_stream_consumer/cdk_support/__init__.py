"""Access to the CDK's construct tree, tokens and synthesis hooks."""
