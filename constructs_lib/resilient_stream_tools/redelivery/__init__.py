"""The operator's side of a redelivery, which the operations API and the test kit share."""
