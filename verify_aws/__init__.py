"""`make verify-aws`: measures undocumented Lambda behavior in a real AWS account."""
