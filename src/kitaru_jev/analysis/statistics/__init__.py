"""Statistical methods on counts and scores, independent of sessions."""
