"""Lambda assets: the runtime package and third-party requirements."""
