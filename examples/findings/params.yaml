# yaml-language-server: $schema=../../findings.schema.json
model: jev-1.13.0
findings: /findings
evidence: /evidence
report: /report
objectives:
  - One guest can see another guest's booking.
  - Discount codes stack.
threshold: 0.7
floor:
  finding_supported_rate: 0.8
