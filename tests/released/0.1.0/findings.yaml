model: jev-1.13.0
findings: /findings
evidence: /evidence
threshold: 0.7
