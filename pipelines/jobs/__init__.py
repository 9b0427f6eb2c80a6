"""One function per command, which connects the table reader, an engine and the storage."""
