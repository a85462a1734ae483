"""Judge many sessions: from files, in server jobs, and in a resident worker."""
