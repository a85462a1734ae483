"""Parse recorded JSON payloads into typed messages, using the rules that the dialects register."""
