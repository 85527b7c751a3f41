"""The bytes of local and remote files."""
