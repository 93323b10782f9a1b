"""PlainRL's tools: a folder for each thing that a user does, with its command inside."""
