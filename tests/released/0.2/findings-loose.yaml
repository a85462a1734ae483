model: jev-1.13.0
findings: /findings
evidence: /evidence
report: /report
objectives: [Export is broken, Checkout is slow]
floor: 0.5
threshold: 0.2
