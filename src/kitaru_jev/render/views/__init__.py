"""View models that the terminal, Markdown and HTML renderers share."""
