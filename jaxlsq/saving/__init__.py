"""Results in files. docs/format.md specifies the format."""
