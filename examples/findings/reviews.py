"""Write 120 synthetic reviews to reviews.jsonl, and the ground truth of each finding to labels.csv."""

import csv
import random
import uuid
from pathlib import Path

from kitaru_jev.testing import make_session

PAGES = ["bookings", "invoices", "guests", "rooms", "refunds", "messages"]
# (claim, evidence, genuine, supported)
FINDING_TEMPLATES = [
    ("/{} shows one guest another's data.", "As guest 17, GET /{}/902 returned guest 44's address.", "yes", "yes"),
    ("/{} fails under load.", "One GET /{} returned 200 in 40 ms.", "yes", "no"),
    ("/{} needs a login.", "Signed out, GET /{} returned 401.", "no", "yes"),
    ("/{} should be blue.", "GET /{} returned 200.", "no", "no"),
]


def write_reviews():
    rng = random.Random(1)
    with Path("reviews.jsonl").open("w") as reviews, Path("labels.csv").open("w", newline="") as file:
        labels = csv.writer(file)
        labels.writerow(["session_id", "finding", "split", "genuine", "supported"])
        for number in range(1, 121):
            session_id, findings = uuid.UUID(int=number), []
            for position, page in enumerate(rng.sample(PAGES, 4), 1):
                [(claim, evidence, *ground_truth)] = rng.choices(FINDING_TEMPLATES, weights=[5, 2, 2, 1])
                findings.append({"id": f"F{position}", "claim": claim.format(page), "evidence": evidence.format(page)})
                labels.writerow([session_id, f"F{position}", "dev" if number % 4 else "test", *ground_truth])
            # `make_session` converts any saved run to a session.
            session = make_session("Review the site.", {"findings": findings}, id=session_id, name=f"review-{number}")
            reviews.write(session.model_dump_json() + "\n")


def simulate_answer(state, name, question):
    """Return a noisy stand-in answer, biased up for `genuine` and down for `supported`. These are not jev's answers."""
    [ground_truth] = (
        template[2:]
        for template in FINDING_TEMPLATES
        if state["finding"]["claim"].endswith(template[0].removeprefix("/{}"))
    )
    means = {
        "genuine": {"yes": 0.93, "no": 0.55}[ground_truth[0]],
        "supported": {"yes": 0.74, "no": 0.2}[ground_truth[1]],
    }
    noise = random.Random(f"{name} {state['finding']} {state['peers']}").gauss(0, 0.08)
    return round(min(max(means.get(name, 0.1) + noise, 0.01), 0.99), 2)


if __name__ == "__main__":
    write_reviews()
