"""The `rescue` operation, which saves the records that a stream mapping has abandoned."""
