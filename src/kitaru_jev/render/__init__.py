"""Output formats. `views` builds blocks, which become terminal text, Markdown or HTML; `json_output` builds JSON."""
