"""Select the request, the answer, the system prompt and the conversation from parsed messages."""
