"""Mask credentials and personal data. Session content goes through `mask` before it reaches a request, file or page."""

from kitaru_jev.masking.masker import Masked, mask

__all__ = ["Masked", "mask"]
