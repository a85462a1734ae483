"""List each tool call once, by pairing the calls in messages with the nodes that executed them."""
