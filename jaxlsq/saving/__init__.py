"""Results in files. docs/saving.md specifies the format."""
