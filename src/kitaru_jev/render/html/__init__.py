"""Render a report or a comparison as one self-contained HTML page, in which every count links to its sessions."""
