# Questions for {subject}. Edit, delete and add questions as needed.
#
# They are uncalibrated and have never been sent to jev. Before you gate on
# one, label some sessions (kitaru-jev label) and run kitaru-jev calibrate.

# Pinned, so that verdicts do not change with TypeSafe's default model.
model: jev-1.14.0

# jev reads the system prompt, the messages, the tool calls and the reply.
state: conversation

# Besides credentials and card numbers, mask email addresses, phone numbers,
# IBANs and IP addresses. Names and street addresses are still sent.
redact: [personal]

# A session of over 32k tokens is `unavailable`. Uncomment this to retry it
# with long context, which is slower and less accurate. kitaru-jev check
# suggests params that reduce the state's size.
# long_context: auto

# A noul question is answered yes or no, and pass_when is the passing answer.
# Backticks name the evidence: `conversation` is every message, `final_answer`
# only the last reply. locate reports the location of a failure.
# A question without pass_when is only a condition for another's applies_when.
questions:
