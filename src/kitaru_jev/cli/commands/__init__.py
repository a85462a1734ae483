"""One module per command: parse the options, call the API, print the result."""
